"""Cars, vans, buses, lorries, diggers and two-wheelers. Each faces x, and stands on its site."""

import numpy as np

from benchmarks.starter.shapes import (
    BICYCLE,
    BOX,
    CAR,
    CUSHION,
    CYLINDER,
    STICK,
    TRUCK,
    Site,
    Surface,
    grid_triangles,
    lattice,
)

# From the tail, as shares of the length: the rear window's foot and top, the windscreen's top and
# foot. Then the least and the most length and height.
BODIES = {
    "saloon": ((0.14, 0.29, 0.56, 0.73), (4.2, 5.1), (1.35, 1.52)),
    "hatchback": ((0.02, 0.15, 0.55, 0.76), (3.3, 4.4), (1.38, 1.6)),
    "estate": ((0.02, 0.11, 0.58, 0.75), (4.2, 4.9), (1.42, 1.6)),
    "off-roader": ((0.015, 0.09, 0.58, 0.73), (4.2, 5.2), (1.6, 1.95)),
    "pickup": ((0.36, 0.39, 0.64, 0.76), (5.0, 6.0), (1.75, 2.0)),
    "van": ((0.005, 0.03, 0.72, 0.87), (4.3, 6.3), (1.8, 2.6)),
}
CARS = [*BODIES, "saloon", "hatchback", "hatchback", "estate"]
# The bands of a body's cross-section are numbered from the floor, up the left side and over.
WINDOW_BANDS, ROOF_BANDS = [4, 10], [6, 7, 8]


def _paint(site: Site, label: int) -> Surface:
    return Surface(
        label,
        brightness=site.scale(0.008, 0.5),
        holes=site.between(0, 0.75) ** 3,
        relief=site.between(0, 0.03),
        grain=site.between(0.2, 0.7),
        mirror=site.between(0, 0.04),
    )


def _wheels(site: Site, axles: list[float], track: float, radius: float, label: int) -> None:
    tyre = Surface(label, site.scale(0.03, 0.3), relief=site.between(0, 0.06), grain=0.12)
    inner, outer = (lattice(axles, [-y, y], radius) for y in (track / 2 - 0.7 * radius, track / 2))
    site.rods(CYLINDER, inner, outer, 2 * radius, tyre)


def _body(
    site: Site,
    size: tuple[float, float, float],
    cabin: tuple[float, ...],
    belt: float,
    axles: list[float],
    paint: Surface,
    glazed_from: float = 0,
) -> None:
    """Add a hollow body with windows above the `belt`, as a tube of cross-sections along x."""
    (length, width, height), u = size, site.between
    pillars = np.linspace(cabin[1], cabin[2], max(3, round(length * (cabin[2] - cabin[1]) / 0.9)))
    arches = np.add.outer(
        np.array(axles) / length + 0.5, np.array([-0.42, -0.2, 0.2, 0.42]) / length
    )
    ends = np.array([0, 0.04, 0.15, 0.4]) / length
    along = np.r_[ends, 1 - ends, cabin, pillars, pillars + u(0.08, 0.2) / length, arches.ravel()]
    along = np.unique(along.clip(0, 1))
    x, from_end = (along - 0.5) * length, np.minimum(along, 1 - along) * length
    rounding = np.exp(-from_end / u(0.08, 0.3))
    nose = np.interp(along, [cabin[3], 1.001], [0, u(0.05, 0.28) * min(1, 5 - 5 * cabin[3])])
    waist = belt + (0.5 - along) * u(0, 0.12) - nose - u(0.05, 0.2) * rounding
    rise = np.interp(along, cabin, [0, 1, 1, 0]) ** 0.8
    roof = waist + 0.03 + rise * (height - waist - 0.06 - u(0, 0.5) * (along - 0.45) ** 2)
    from_axle = np.abs(x[:, None] - np.array(axles)).min(1)
    floor = u(0.15, 0.3) + 0.12 * rounding
    sill = np.maximum(floor, np.minimum(0.68 * (from_axle < 0.3), waist - 0.15))
    half = width / 2 * (1 - u(0.12, 0.35) * rounding)
    top = half * (0.93 - rise * u(0.08, 0.22) * min(1, 1.5 / height) ** 2)
    side = [
        (0.6 * half, floor),
        (0.6 * half, sill),
        (0.96 * half, sill),
        (half, (sill + 2 * waist) / 3),
        (0.94 * half, waist),
        (top, roof - 0.1 * rise - 0.02),
        (0.85 * top, roof),
        (0.3 * top, roof + 0.035),
    ]
    ring = [*side, *((-y, z) for y, z in reversed(side)), side[0]]
    vertices = np.stack([np.c_[x, y, z] for y, z in ring], 1)
    caps = vertices[[0, -1]].mean(1, keepdims=True).repeat(len(ring), 1)
    vertices = np.concatenate([caps[:1], vertices, caps[1:]])

    triangles, middle = (
        grid_triangles(*vertices.shape[:2]),
        np.r_[0, (along[1:] + along[:-1]) / 2, 1],
    )
    is_glass = np.zeros(triangles.shape[:2], bool)
    is_pillar = ((middle[:, None] - pillars) * length - 0.05).clip(-1, 1) ** 2 < 0.06**2
    in_cabin = (middle > max(cabin[1], glazed_from)) & (middle < cabin[3])
    is_glass[:, WINDOW_BANDS] = (in_cabin & ~is_pillar.any(1))[:, None]
    is_screen = np.isin(np.searchsorted(cabin, middle), (1, 3)) & (middle > glazed_from)
    is_glass[:, ROOF_BANDS] = is_screen[:, None]
    site.mesh(vertices, triangles[~is_glass], paint)
    glass = Surface(paint.label, 0.1, holes=u(0.2, 1), depth=0.02, obstacles=site.scale(0.1, 3))
    site.mesh(vertices, triangles[is_glass], glass)

    inside = Surface(paint.label, site.scale(0.02, 0.3), holes=u(0, 0.5), relief=0.08)
    rows = np.arange((cabin[2] - 0.5) * length - 0.35, (cabin[1] - 0.5) * length, -0.95)
    seats = lattice(rows, [-width / 5, width / 5], belt - 0.2)
    site.put(CUSHION, seats, (0.25, 0.5, 0.65), inside)
    site.put(BOX, np.add(seats, (0, 0, 0.4)), (0.1, 0.22, 0.2), inside)
    mirrors = lattice((cabin[3] - 0.5) * length - 0.35, [-width / 2, width / 2], belt + 0.06)
    site.put(BOX, mirrors, (0.1, 0.3, 0.13), paint)


def car(site: Site, label: int = CAR) -> None:
    kind, u = site.pick(CARS), site.between
    cabin, lengths, heights = BODIES[kind]
    length, height = u(*lengths), u(*heights)
    width, axles = 1.2 + length * u(0.11, 0.14), [0.85 - length / 2, length / 2 - 0.88]
    if label == CAR and not site.claim(width / 2, length - width):
        return
    cabin = tuple(np.sort(np.multiply(cabin, site.rng.uniform(0.95, 1.05, 4))))
    belt, closed = min(height * u(0.62, 0.7), 1.35), 0.6 * (kind == "van" and site.chance(0.6))
    _body(site, (length, width, height), cabin, belt, axles, _paint(site, label), closed)
    _wheels(site, axles, width - 0.04, u(0.29, 0.36), label)


def bus(site: Site) -> None:
    length, width, height = site.between(7, 13), site.between(2.3, 2.55), site.between(2.7, 3.9)
    if site.claim(width / 2, length - width):
        axles, belt = [2.6 - length / 2, length / 2 - 2.2], site.between(1.2, 1.8)
        cabin = (0.002, 0.012, 0.97, 0.997)
        _body(site, (length, width, height), cabin, belt, axles, _paint(site, TRUCK), 0.02)
        _wheels(site, axles, width - 0.04, 0.48, TRUCK)


def lorry(site: Site) -> None:
    """Add a lorry or a trailer, with a box, a tank or an open bed."""
    u = site.between
    length, width, deck, cab = site.scale(3, 12), u(1.9, 2.5), u(0.7, 1.3), u(1.7, 3)
    if not site.claim(width / 2, length + cab - width):
        return
    load, front = site.at(-cab / 2, 0), site.at(length / 2 + 0.1, 0)
    if site.chance(0.85):
        tall, bonnet = deck + u(1.2, 2), 1.7 / cab
        cabin = (0.01, 0.05, 0.82 * bonnet, 0.98 * bonnet)
        _body(front, (cab, width * 0.92, tall), cabin, tall - 0.85, [0.1], _paint(site, TRUCK), 0.2)
        _wheels(front, [0.1], width * 0.92, deck * 0.42, TRUCK)
    axles = [-length * 0.27 + 1.15 * axle for axle in range(1 + (length > 6))]
    _wheels(load, axles, width - 0.05, deck * 0.42, TRUCK)
    steel = Surface(TRUCK, site.scale(0.05, 0.5), u(0, 0.1), relief=u(0, 0.06), grain=u(0.2, 1))
    load.put(BOX, (0, 0, deck * 0.75), (length, width * 0.45, deck * 0.4), steel)
    load.put(BOX, (-length / 2, 0, deck * 0.5), (0.1, width * 0.9, 0.12), steel)
    boxes = lattice(
        site.rng.uniform(0, length / 2.5, 2), [-width * 0.36, width * 0.36], deck * 0.65
    )
    load.put(BOX, boxes, (u(0.4, 1.2), width / 4, deck * 0.45), steel)
    kind, tall = site.pick(["box", "box", "bed", "bed", "tank"]), u(1.6, 2.7)
    tall = {"box": tall, "bed": u(0.15, 1.2), "tank": 0.15}[kind]
    load.put(BOX, (0, 0, deck + tall / 2), (length, width, tall), steel)
    if kind == "tank":
        load.rods(CYLINDER, *lattice([-length / 2, length / 2], 0, deck + 1), width * 0.85, steel)
    for _ in site.some(3 * (kind == "bed")):
        centre = (u(-0.35, 0.35) * length, u(-0.4, 0.4), deck + tall)
        load.put(site.pick([BOX, CUSHION]), centre, site.rng.uniform(0.3, 1.8, 3), steel)


def digger(site: Site) -> None:
    if not site.claim(2):
        return
    u, site = site.between, site.at(0, 0, size=site.between(0.55, 1.15))
    steel = Surface(TRUCK, 0.3, u(0, 0.15), relief=u(0.02, 0.12))
    site.put(CUSHION, lattice(0, [-1, 1], 0.42), (3.8, 0.6, 0.9), steel)
    top = site.at(0, 0, 1, yaw=u(-60, 60))
    top.put(CUSHION, (-0.6, 0, 0.55), (3.4, 2.5, 1.3), steel)
    top.put(BOX, (0.5, 0.65, 1.3), (1.4, 1, 1.4), steel._replace(holes=0.5))
    joints = [(0.6, -0.2, 0.7), (u(2.5, 4), -0.2, u(2, 4)), (u(4.5, 6), -0.2, u(-0.5, 1))]
    top.rods(BOX, joints[:2], joints[1:], 0.42, steel)
    top.put(CUSHION, joints[2], (1, 1, 0.9), steel)


def vehicle(site: Site, heavy: float) -> None:
    """Add a car, or with the chance `heavy` something larger."""
    (site.pick([lorry, lorry, lorry, bus]) if site.chance(heavy) else car)(site)


def two_wheeler(site: Site, label: int = BICYCLE) -> None:
    """Add a bicycle or a motorcycle, whose saddle is 0.9 m high and 0.25 m behind the middle."""
    has_engine, metal = site.chance(0.3), Surface(label, site.scale(0.05, 0.4), holes=0.15)
    turn = np.linspace(0, 2 * np.pi, 10)
    rim = np.c_[np.cos(turn), 0 * turn, 1 + np.sin(turn)] * 0.32
    for x in (-0.56, 0.56):
        site.at(x, 0).rods(STICK, rim[:-1], rim[1:], 0.14 if has_engine else 0.06, metal)
    frame = [(-0.56, 0.32), (-0.25, 0.9), (-0.1, 0.3), (0.42, 0.8), (0.56, 0.32), (0.38, 1.05)]
    joints = np.insert(frame, 1, 0, axis=1)
    site.rods(STICK, joints[[0, 1, 2, 0, 1, 4]], joints[[1, 2, 3, 2, 3, 5]], 0.06, metal)
    site.put(BOX, [(0.38, 0, 1.05), (-0.3, 0, 0.9)], [(0.05, 0.6, 0.05), (0.3, 0.16, 0.07)], metal)
    if has_engine:
        sizes = [(1.4, 0.42, 0.55), (0.4, 0.45, site.between(0.3, 0.8))]
        site.put(CUSHION, [(-0.15, 0, 0.6), (0.48, 0, 0.8)], sizes, metal._replace(relief=0.08))
