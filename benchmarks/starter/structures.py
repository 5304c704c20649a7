"""Buildings, walls, fences, poles, and the things in a street that belong to no class."""

import numpy as np

from benchmarks.starter.plants import bush, clipped, foliage
from benchmarks.starter.shapes import (
    BALL,
    BOX,
    BUILDING,
    CONE,
    CUSHION,
    CYLINDER,
    FENCE,
    OBJECT,
    POLE,
    ROOF,
    SIGN,
    STICK,
    TAPER,
    Site,
    Surface,
    lattice,
)

# A building reaches so far below its site, since the ground under it is not level.
FOUNDATION = 3


def masonry(site: Site, label: int) -> Surface:
    relief, fuzz = site.between(0, 0.45) ** 4, site.between(0, 0.35) ** 4
    return Surface(label, site.scale(0.08, 0.6), 0, relief, fuzz, grain=site.scale(0.1, 1))


def building(site: Site, length: float, depth: float, height: float) -> None:
    """Add a building whose front runs along x, with its middle at the site."""
    u, wall = site.between, masonry(site, BUILDING)
    site, storey, recess = site.at(0, depth / 2), u(2.6, 4), site.scale(0.05, 0.4)
    if site.chance(0.2):
        site.put(BOX, (0, 0, (height - FOUNDATION) / 2), (length, depth, height + FOUNDATION), wall)
    else:
        # The windows are a core, which shows between slabs that run through the whole building.
        rooms = site.pick([0, 0, u(0, 3)])
        glass = Surface(BUILDING, site.scale(0.01, 0.3), u(0, 0.8), -rooms, 0, u(0.4, 2), u(0, 0.1))
        site.put(BOX, (0, 0, height / 2), (length - 2 * recess, depth - 2 * recess, height), glass)
        bay, solid = u(1.2, 4.5), site.pick([u(0.04, 0.25), u(0.3, 0.8), u(0.5, 0.85)])
        x, y = (
            np.linspace(-0.5, 0.5, 2 + int(s / bay)) * (s - bay * solid) for s in (length, depth)
        )
        site.put(BOX, lattice(x, 0, height / 2), (bay * solid, depth, height), wall)
        site.put(BOX, lattice(0, y, height / 2), (length, bay * solid, height), wall)
        band, jut = storey * u(0.2, 0.65), u(-0.1, 0.2)
        floors = np.r_[np.arange(storey + u(0, 0.6), height, storey), height] - band / 4
        site.put(BOX, lattice(0, 0, floors), (length + jut, depth + jut, band), wall)
        plinth = u(0.2, 1.6) + FOUNDATION
        site.put(BOX, (0, 0, plinth / 2 - FOUNDATION), (length + jut, depth + jut, plinth), wall)
    if height < 10 and site.chance(0.7):
        rise, eaves = u(1, 4), u(0.2, 1.4)
        yaw, plan = site.pick([(0, (length, depth)), (90, (depth, length))])
        sizes = (plan[0] + eaves, plan[1] + eaves, rise)
        site.at(0, 0, height + rise / 2, yaw).put(
            ROOF, (0, 0, 0), sizes, wall._replace(relief=0.04)
        )
    for _ in site.some(length / 3):
        _annex(site.at(u(-0.5, 0.5) * length, -depth / 2), min(height, 9), wall)


def _annex(site: Site, height: float, wall: Surface) -> None:
    """Add what juts out of a front: a bay, a balcony, a pipe, steps, a porch, or a creeper."""
    u, kind = site.between, site.pick(["bay", "bay", "balcony", "pipe", "steps", "porch", "ivy"])
    width, reach = u(0.4, 4), u(0.2, 1.5)
    if kind == "bay":
        site.put(BOX, (0, 0, u(0, height * 0.7)), (width, reach, u(0.3, 3)), wall)
    elif kind == "balcony":
        floors = lattice(0, 0, np.arange(u(2.5, 3.5), height, 2.9))
        site.put(BOX, floors, (width + 1, 2 * reach, u(0.15, 1.1)), wall._replace(holes=u(0, 0.4)))
    elif kind == "pipe":
        site.put(CYLINDER, (0, -0.1, height / 2), (*[site.scale(0.08, 0.6)] * 2, height), wall)
    elif kind == "steps":
        steps = np.arange(1, int(u(2, 7)))[:, None]
        site.put(BOX, (0, 0, 0), (width + 1, 4, 0) + steps * (0, -0.56, 0.34), wall)
    elif kind == "porch":
        top, post = u(2.3, 3.5), site.scale(0.08, 0.6)
        site.put(BOX, (0, -reach, top), (2 * width, 2 * reach, u(0.1, 0.5)), wall)
        site.put(BOX, lattice([-width, width], -2 * reach, top / 2), (post, post, top), wall)
    elif site.chance(0.3):
        leaves = clipped(site) if site.chance(0.5) else foliage(site, 0.5, 4, 20)
        site.put(CUSHION, (0, 0, u(0.5, 2)), (width, 0.7, u(1, 4)), leaves)


def fence(site: Site, length: float, kind: str | None = None) -> None:
    """Add a wall or a fence from the site along x, in panels that can follow the ground."""
    u, solid = site.between, masonry(site, FENCE)
    kind = kind or site.pick(
        ["wall", "wall", "boards", "pickets", "pickets", "rails", "wire", "lattice", "posts"]
    )
    count = max(1, round(length / u(1.5, 3)))
    panel, posts = length / count, np.linspace(0, length, count + 1)
    middles, height = posts[1:] - panel / 2, u(0.7, 2.2)
    foot = (
        u(0.15, 0.7) if kind in ("pickets", "rails", "wire", "lattice") and site.chance(0.45) else 0
    )
    if kind in ("wall", "boards") or foot:
        top = foot or (site.scale(0.3, 2.8) if kind == "wall" else height)
        thickness = 0.04 if kind == "boards" else u(0.15, 0.45)
        site.put(BOX, lattice(middles, 0, top / 2 - 0.2), (panel, thickness, top + 0.4), solid)
        height = height if foot else top
    if kind == "barrier":
        height = u(0.75, 1.15)
        sizes, plastic = (
            (panel * u(0.8, 1), 0.7, 2 * height),
            solid._replace(holes=u(0, 0.5) ** 2, relief=u(0, 0.1)),
        )
        site.put(ROOF, lattice(middles, 0, 0), sizes, plastic)
        site.put(BOX, lattice(middles, 0, height / 2), (sizes[0], u(0.15, 0.45), height), plastic)
        return
    if kind == "posts":  # their wires are too thin to show
        width, height = site.scale(0.06, 0.3), u(0.7, 1.9)
        site.put(CYLINDER, lattice(posts, 0, height / 2 - 0.1), (width, width, height), solid)
        return
    if kind == "lattice":
        feet, height = lattice(np.arange(0, length, u(0.15, 0.3)), 0, foot), u(0.7, 1.3) + foot
        for lean in (-0.6, 0.6):
            site.rods(BOX, feet, np.add(feet, (lean, 0, height - foot)), 0.05, solid)
    if kind == "guardrail":
        height = u(0.65, 0.85)
        site.put(BOX, lattice(middles, -0.08, height - 0.15), (panel, 0.08, 0.31), solid)
    if kind == "pickets":
        pitch = u(0.09, 0.25)
        centres = lattice(np.arange(0, length, pitch), 0, height / 2 + 0.05)
        site.put(BOX, centres, (pitch * u(0.15, 0.8), 0.03, height - 0.1), solid)
    if kind in ("pickets", "rails", "wire"):
        levels = np.linspace(height * u(0.8, 1), foot + 0.2, int(u(2, 6)) if kind == "rails" else 2)
        site.put(BOX, lattice(middles, 0.03, levels), (panel, 0.04, site.scale(0.03, 0.13)), solid)
    if kind == "wire":
        wire = Surface(FENCE, grain=u(1, 4), depth=0.03, obstacles=site.scale(0.1, 2))
        site.put(BOX, lattice(middles, 0, height / 2), (panel, 0.01, height), wire)
    if kind != "wall" or site.chance(0.3):
        post = u(0.3, 0.55) if kind == "wall" or (foot and site.chance(0.4)) else u(0.05, 0.14)
        site.put(BOX, lattice(posts, 0.04, height / 2), (post, post, height + u(0, 0.3)), solid)


def pole(site: Site) -> None:
    """Add a lamp, a sign, a traffic light or a row of bollards, with the road towards -y."""
    if not site.claim(0.25):
        return
    u, metal = site.between, Surface(POLE, site.scale(0.1, 0.6))
    kind = site.pick(["lamp", "lamp", "sign", "sign", "sign", "lights", "bollards", "board"])
    height = {"lamp": u(3.5, 10), "lights": u(2.6, 6), "bollards": u(0.6, 1.2)}.get(
        kind, u(1.2, 3.4)
    )
    width = u(0.05, 0.1) if kind in ("sign", "board") else site.scale(0.08, 0.32)
    places = {"bollards": np.arange(int(u(1, 7))) * u(1.2, 3), "board": [0, u(0.6, 2.5)]}
    feet = lattice(places.get(kind, 0), 0, height / 2 - 0.2)
    site.put(site.pick([CYLINDER, TAPER]), feet, (width, width, height + 0.4), metal)
    plate = Surface(SIGN, 1, relief=u(0, 0.03))
    if kind in ("lamp", "lights"):
        end = (0, -u(0.1, 2.5), height + u(0, 0.5))
        site.rods(STICK, (0, 0, height), end, 0.1, metal)
        site.put(CUSHION, end, (0.35, 0.6, 0.25) if kind == "lamp" else (0.35, 0.35, 1), metal)
    if kind == "board":
        site.put(BOX, (feet[1, 0] / 2, 0, height), (feet[1, 0] + 0.3, 0.06, u(0.4, 1.6)), plate)
    elif kind == "sign" or (kind != "bollards" and site.chance(0.25)):
        front, top = site.at(0, 0, yaw=site.pick([0, 0, 90]) + u(-20, 20)), min(height, 3.2)
        for below in np.arange(int(u(1, 2.6))) * 0.6:
            sizes = (0.05, u(0.3, 0.85), u(0.25, 0.85))
            front.put(site.pick([BOX, BALL]), (width / 2, 0, max(top - below, 0.8)), sizes, plate)


def thing(site: Site) -> None:
    """Add a bin, a cabinet, a bench, a cone, a planter, a pile or the like."""
    if not site.claim(0.45):
        return
    u, site = site.between, site.at(0, 0, yaw=site.pick([0, site.between(0, 180)]))
    stuff = masonry(site, OBJECT)._replace(holes=u(0, 0.15))
    kind = site.pick(
        ["bins", "bins", "cabinet", "bench", "cones", "planter", "pile", "post", "beacon"]
    )
    if kind == "bins":
        size = np.array([0.58, 0.68, 1.05]) * u(0.7, 1.2)
        centres = lattice(np.arange(int(u(1, 4))) * size[0] * 1.15, 0, size[2] / 2)
        site.put(site.pick([BOX, CUSHION, CYLINDER]), centres, size, stuff)
    elif kind == "cabinet":
        size = (site.scale(0.4, 2.2), u(0.3, 1), site.scale(0.5, 2.2))
        site.put(BOX, (0, 0, size[2] / 2), size, stuff)
    elif kind == "bench":
        length, seat = u(0.5, 2.2), u(0.4, 0.75)
        site.put(
            BOX, [(0, 0, seat), (0, 0.25, 0.7)], [(length, 0.5, 0.06), (length, 0.05, 0.3)], stuff
        )
        site.put(BOX, lattice([-length / 2, length / 2], 0, seat / 2), (0.06, 0.45, seat), stuff)
    elif kind == "cones":
        tall = u(0.45, 1.1)
        centres = lattice(np.arange(int(u(1, 6))) * u(1, 3), 0, tall / 2)
        site.put(site.pick([CONE, CONE, TAPER]), centres, (tall / 2.2, tall / 2.2, tall), stuff)
    elif kind == "planter":
        size = (u(0.5, 2), u(0.5, 1), u(0.3, 0.8))
        site.put(BOX, (0, 0, size[2] / 2), size, stuff._replace(label=FENCE))
        bush(site.at(0, 0, size[2]), 1.5)
    elif kind == "beacon":  # a low sign, as at road works
        tall, width = u(0.8, 2), site.scale(0.2, 0.9)
        plate, top = stuff._replace(label=SIGN), tall * u(0.3, 0.9)
        site.put(
            BOX, [(0, 0, 0.06), (0, 0, tall / 2)], [(0.7, 0.4, 0.12), (0.06, 0.06, tall)], stuff
        )
        site.put(site.pick([BOX, BALL]), (0.05, 0, tall - top / 2), (0.06, width, top), plate)
    elif kind == "post":  # such as a hydrant, a letter box or a parking meter
        tall, head = u(0.5, 1.5), site.rng.uniform(0.15, 0.55, 3)
        site.put(CYLINDER, (0, 0, tall / 2), (*[site.scale(0.06, 0.35)] * 2, tall), stuff)
        site.put(site.pick([BOX, CUSHION]), (0, 0, tall), head, stuff)
    else:
        for _ in range(int(u(1, 5))):
            size, part = site.rng.uniform(0.15, 1.2, 3), site.at(u(-1, 1), u(-1, 1), yaw=u(0, 90))
            part.put(site.pick([BOX, BALL, CUSHION, CYLINDER]), (0, 0, size[2] * 0.4), size, stuff)


def shelter(site: Site) -> None:
    """Add a roof on posts, as over a bus stop or a path, or a container."""
    u, steel = site.between, masonry(site, BUILDING)
    length, width, height = site.scale(2.5, 14), u(1.5, 3), u(2.1, 3.2)
    if not site.claim(width / 2, length - width):
        return
    if site.chance(0.4):
        site.put(BOX, (0, 0, height / 2 - 0.2), (length, width, height), steel)
        return
    site.put(site.pick([BOX, ROOF]), (0, 0, height), (length, width, u(0.1, 0.5)), steel)
    posts = np.linspace(-0.45, 0.45, 2 + int(length / 3)) * length
    site.put(
        BOX, lattice(posts, [-width / 2.2, width / 2.2], height / 2), (0.12, 0.12, height), steel
    )
    if site.chance(0.5):
        site.put(
            BOX, (0, width / 2.2, 1.2), (length * 0.9, 0.05, 1.8), steel._replace(holes=u(0, 0.8))
        )
