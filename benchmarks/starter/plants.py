"""Trees, bushes and hedges. Foliage is a hull that rays sink into."""

import numpy as np

from benchmarks.starter.shapes import (
    BALL,
    BOX,
    CONE,
    CUSHION,
    PLANT,
    STICK,
    TAPER,
    TRUNK,
    Site,
    Surface,
    lattice,
)


def foliage(site: Site, depth: float, least: float, most: float) -> Surface:
    """Draw leaves of that depth, with between `least` and `most` obstacles in a metre."""
    obstacles, grain = depth * site.scale(least, most), site.scale(0.12, 0.7)
    return Surface(PLANT, 0.4, site.between(0, 0.06), grain=grain, depth=depth, obstacles=obstacles)


def tree(site: Site) -> None:
    if not site.claim(0.4):
        return
    u, rng = site.between, site.rng
    kind = site.pick(["leafy"] * 6 + ["conifer", "conifer", "bare", "palm"])
    radius = site.scale(0.8, 6)
    fork, girth = u(0.8, 2.5) + radius * u(0, 0.6), 0.06 + radius * u(0.04, 0.17)
    site = site.at(0, 0, yaw=u(0, 360), pitch=rng.normal(0, 3.5))
    bark = Surface(TRUNK, relief=u(0.005, 0.06), grain=u(0.1, 0.4))
    if kind == "palm":
        fork, radius = u(2, 9), u(1.2, 2.5)
    joints = np.c_[rng.normal(0, 0.025 * fork, (3, 2)), [-0.4, fork / 2, fork + radius / 3]]
    site.rods(TAPER, joints[0], joints[1], girth * 1.3, bark)
    site.rods(TAPER, joints[1], joints[2], girth, bark)
    if kind == "conifer":
        tall, lowest = radius * u(2.5, 4), u(0, 1) * fork
        shares = np.arange(4)[:, None] / 4
        centres = (0, 0, lowest + tall / 4) + shares * (0, 0, tall * 0.8)
        sizes = (1.5 * radius, 1.5 * radius, tall / 2) - shares * (radius, radius, 0)
        site.put(CONE, centres, sizes, foliage(site, radius, 1, 8))
        return
    if radius < 1.5 and site.chance(0.4):  # the stakes of a young tree
        stakes = lattice([-0.35, 0.35], [-0.3, 0.3], fork * 0.35)[: int(u(1, 5))]
        site.put(STICK, stakes, (0.08, 0.08, fork * 0.7), bark)
    elif site.chance(0.2):  # a second stem
        site.rods(TAPER, (0, 0, u(0, 1)), (u(0.5, 1.5), 0, fork + radius / 2), girth * 0.8, bark)
    count = int(u(6, 15))
    ways = rng.normal(0, 1, (count, 3))
    ways *= rng.uniform(0.4, 0.8, (count, 1)) / np.linalg.norm(ways, axis=1, keepdims=True)
    upright = 0.3 if kind == "palm" else u(0.5, 1.4)
    centres = joints[2] + radius * np.add(ways, (0, 0, 0.55)) * (1, 1, upright)
    site.rods(STICK, joints[2] - (0, 0, radius / 3), centres, girth / 3, bark._replace(label=PLANT))
    sizes = radius * rng.uniform(0.55, 1.2, (count, 3)) * (1, 1, min(upright, 0.9))
    density = (0.08, 0.4) if kind == "bare" else (0.35, 7)
    site.put(BALL, centres, sizes, foliage(site, radius * 0.8, *density))
    if site.chance(0.12):  # ivy, or shoots round the trunk
        site.put(
            BALL, (0, 0, fork / 3), (girth + 0.7, girth + 0.7, fork), foliage(site, 0.7, 2, 10)
        )


def bush(site: Site, largest: float = 4) -> None:
    """Add a clipped bush or a wild one."""
    size, u, rng = site.scale(0.5, largest), site.between, site.rng
    site, upright = site.at(0, 0, yaw=u(0, 180)), site.scale(0.45, 2.6)
    if site.chance(0.25):
        size = min(size, 2.5) / max(1, upright - 0.5)
        sizes = (size, size * u(0.7, 1), size * upright)
        leaves = clipped(site) if site.chance(0.4) else foliage(site, size * 0.8, 5, 40)
        site.put(site.pick([BALL, CUSHION, CONE]), (0, 0, sizes[2] * 0.4), sizes, leaves)
        return
    count = int(u(3, 9))
    centres = rng.uniform((-0.5, -0.35, 0.05), (0.5, 0.35, 0.7 * upright), (count, 3)) * size
    sizes = size * rng.uniform(0.35, 0.85, (count, 3))
    site.put(BALL, centres, sizes, foliage(site, size * 0.6, 1.5, 25))


def clipped(site: Site) -> Surface:
    """Draw leaves so dense that they are a rough wall."""
    relief, fuzz = site.scale(0.02, 0.2), site.scale(0.03, 0.15)
    return Surface(PLANT, 0.4, site.between(0, 0.02), relief, -fuzz, site.scale(0.15, 0.8))


def hedge(site: Site, length: float) -> None:
    """Add a hedge from the site along x, which is clipped or grows wild."""
    u, rng, is_clipped = site.between, site.rng, site.chance(0.55)
    height, width = site.scale(0.45, 3.4), u(0.5, 1.6)
    count = max(1, round(length / u(0.7, 2.2)))
    centres = lattice((np.arange(count) + 0.5) * length / count, width / 2, height * 0.45)
    unevenness = site.scale(0.005, 0.05) if is_clipped else site.scale(0.03, 0.3)
    sizes = (1.6 * length / count, width, height * 1.1) * rng.lognormal(0, unevenness, (count, 3))
    centres[:, 1] += rng.normal(0, unevenness, count)
    if is_clipped:
        leaves = clipped(site) if site.chance(0.6) else foliage(site, width, 15, 70)
        site.put(site.pick([BOX, BOX, CUSHION]), centres, sizes, leaves)
    else:
        site.put(CUSHION, centres, sizes, foliage(site, width, 2, 25))


def weeds(site: Site, length: float) -> None:
    """Add a bed of flowers or a strip of tall grass, from the site along x."""
    height, width, count = site.scale(0.25, 0.8), site.scale(0.4, 2.5), 1 + int(length / 0.8)
    centres = lattice(np.linspace(0, length, count), width / 2, 0)
    sizes = (1.6, width, 2 * height) * site.rng.lognormal(0, site.between(0.1, 0.4), (count, 3))
    leaves = foliage(site, width, 2, 25)._replace(grain=site.scale(0.06, 0.3))
    site.put(CUSHION, centres, sizes, leaves)


def undergrowth(site: Site, length: float, width: float) -> None:
    """Cover a rectangle round the site with low plants."""
    count, tall = int(2 + length * width / 2.5), site.scale(0.4, 1.8)
    centres = site.rng.uniform(-0.5, 0.5, (min(count, 60), 3)) * (length, width, 0)
    sizes = site.rng.uniform(0.5, 1.5, centres.shape) * (2.2, 2.2, 1.6 * tall)
    site.put(BALL, centres, sizes, foliage(site, 1.6, 1.5, 18))
