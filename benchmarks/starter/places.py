"""Whole scenes: a road along x, with a row of lots on each side, on ground that is not flat."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.starter.people import cyclist, group
from benchmarks.starter.plants import bush, hedge, tree, undergrowth, weeds
from benchmarks.starter.shapes import (
    BALL,
    BOX,
    BUILDING,
    ROAD,
    SIDEWALK,
    TERRAIN,
    Site,
    Surface,
    grid_triangles,
    lattice,
)
from benchmarks.starter.structures import building, fence, masonry, pole, shelter, thing
from benchmarks.starter.vehicles import car, digger, two_wheeler, vehicle

# The scene reaches so far along the road and to each side. Small things stand only nearer.
EXTENT, NEAR = 75, 45
Maker = Callable[[Site], None]


def ground(
    site: Site, length: float, near: float, far: float, label: int, wild: bool = False
) -> None:
    """Cover x from 0 to `length`, and y from `near` to `far`. The edges drop like kerbs."""
    u, rng = site.between, site.rng
    x = np.linspace(0, length, 2 + int(length / 1.5))
    y = near + (far - near) * np.linspace(0, 1, 2 + int(2.2 * (far - near) ** 0.6)) ** 1.8
    vertices = lattice(np.r_[0, x, length], np.r_[near, y, far], 0).reshape(len(x) + 2, -1, 3)
    if label == TERRAIN:
        bumps, fuzz = (
            (u(0, 0.1), site.scale(0.015, 0.15)) if wild else (u(0, 0.03), site.scale(0.003, 0.08))
        )
        surface = Surface(label, 0.4, u(0, 0.03), u(0, 0.25) ** 2, fuzz, site.scale(0.2, 1.5))
    else:
        bumps, fuzz = u(0, 0.006), site.scale(0.0002, 0.004) * (1 if label == ROAD else 2)
        surface = Surface(label, site.scale(0.04, 0.3), 0, u(0, 0.09) ** 2, fuzz, u(0.3, 2))
        if site.chance(0.15):  # puddles
            surface = surface._replace(holes=u(0, 0.4), mirror=u(0, 0.05))
    vertices[..., 2] = rng.normal(0, bumps, vertices.shape[:2])
    vertices[[0, -1], :, 2] = vertices[:, [0, -1], 2] = -0.6
    site.mesh(vertices, grid_triangles(*vertices.shape[:2]), surface)


@dataclass(frozen=True)
class Lot:
    """A strip beside the road. Its site is at a front corner, and y leads away from the road."""

    site: Site
    length: float
    people: float  # how many groups stand on 100 square metres
    heavy: float  # the share of lorries and buses

    def scatter(self, maker: Maker, mean: float, near: float, far: float) -> None:
        """Make about `mean` things for each 10 m of the front, from `near` to `far` behind it."""
        u = self.site.between
        for _ in self.site.some(mean * self.length / 10):
            site = self.site.at(u(0, self.length), u(near, far))
            if maker in (tree, bush) or np.hypot(*site.origin[:2]) < NEAR:
                maker(site)

    def cover(self, label: int, near: float = 0, far: float = EXTENT, wild: bool = False) -> None:
        ground(self.site, self.length, near, far, label, wild)

    def enclose(self, chance: float, kind: str | None = None, gate: float = 0) -> None:
        """Perhaps close the front but for a `gate`, with a fence, a hedge or both."""
        site = self.site
        if site.chance(chance):
            has_fence = kind or site.chance(0.6)
            if has_fence:
                fence(site.at(gate, 0.15), self.length - gate, kind)
            if not has_fence or site.chance(0.35):
                hedge(site.at(gate, site.between(-0.1, 0.6)), self.length - gate)
        if site.chance(0.2):
            weeds(
                site.at(gate, site.between(-0.5, 1.5)), (self.length - gate) * site.between(0.2, 1)
            )

    def backdrop(self, near: float) -> None:
        site, u = self.site, self.site.between
        if site.chance(0.55):
            place = site.at(self.length / 2, u(near, near + 20), yaw=u(-15, 15))
            building(place, self.length * u(0.5, 1), u(8, 15), site.scale(4, 30))
        self.scatter(tree, u(0, 2), near, near + 20)


def house(lot: Lot) -> None:
    site, u = lot.site, lot.site.between
    garden, drive = site.pick([0, u(0, 2), u(2, 6), u(2, 6), u(4, 11)]), site.pick([0, u(2.8, 5)])
    paving = site.pick([SIDEWALK, SIDEWALK, ROAD])
    front = Lot(site.at(drive, 0), lot.length - drive, lot.people, lot.heavy)
    front.cover(site.pick([TERRAIN, TERRAIN, TERRAIN, SIDEWALK]))
    lot.enclose(0.85 * (garden > 1), gate=drive * site.chance(0.8))
    width = front.length * u(0.6, 1)
    building(site.at(drive + width / 2, garden, yaw=u(-3, 3)), width, u(7, 12), u(2.8, 9))
    if drive:
        ground(site, drive, 0, EXTENT, paving)
        if site.chance(0.45):
            car(site.at(drive / 2, u(2.3, 6), yaw=site.pick([-90, 90]) + u(-5, 5)))
        if site.chance(0.6):
            building(site.at(drive / 2, max(garden, 8) + u(0, 3)), drive, 6, u(2.2, 3))
    if site.chance(0.6):
        site.pick([fence, hedge])(site.at(0, 0.2, yaw=90), garden + u(0, 15))
    front.scatter(bush, u(0, 4) * (garden > 0.7), 0.7, max(garden, 0.8))
    front.scatter(lambda place: weeds(place, u(0.5, 5)), u(0, 1.5) * (garden > 1), 0, garden)
    front.scatter(tree, u(0, 1.3) * (garden > 2), 1, garden)
    lot.scatter(thing, u(0, 1.5), 0.3, garden)
    lot.scatter(two_wheeler, 0.1, 0, garden)
    lot.backdrop(garden + 13)


def block(lot: Lot) -> None:
    site, u = lot.site, lot.site.between
    square, is_green = site.pick([0, u(0, 4), u(2, 18)]), site.chance(0.35)
    lot.cover(TERRAIN if is_green else SIDEWALK)
    place = site.at(lot.length / 2, square, yaw=u(-2, 2))
    building(place, lot.length * site.pick([1, u(0.6, 1)]), u(10, 25), site.scale(4, 35))
    lot.enclose(0.35 * (square > 2))
    lot.scatter(group, lot.people * square / 10 * (not is_green), 0, square - 0.4)
    for maker, mean in (
        (thing, 0.2),
        (tree, 0.15),
        (bush, 0.5 * is_green),
        (pole, 0.08),
        (shelter, 0.02),
    ):
        lot.scatter(maker, u(0, mean) * square, 0, square)
    if site.chance(0.15):
        x = u(0, lot.length)
        for place_in_rack in range(int(u(1, 8))):
            two_wheeler(site.at(x + 0.7 * place_in_rack, max(0, square - 1), yaw=u(70, 110)))


def car_park(lot: Lot) -> None:
    site, u = lot.site, lot.site.between
    lot.cover(ROAD)
    lot.enclose(0.5, gate=site.pick([0, 6]))
    taken, slant, first = u(0.15, 0.9), site.pick([90, 90, 60]), u(3, 6)
    for y in first + np.array([0, 11, 16, 27]):
        for x in np.arange(1.5, lot.length - 1, u(2.4, 3)):
            if site.chance(taken):
                yaw = slant + site.pick([0, 180]) + u(-4, 4)
                vehicle(site.at(x, y + u(-0.4, 0.4), yaw=yaw), lot.heavy / 3)
    for maker, mean in ((pole, 0.8), (tree, 0.5), (thing, 0.5), (group, lot.people / 2)):
        lot.scatter(maker, mean, 0, 25)
    lot.backdrop(38)


def yard(lot: Lot) -> None:
    site, u = lot.site, lot.site.between
    lot.cover(site.pick([ROAD, SIDEWALK, TERRAIN]))
    lot.enclose(0.8, site.pick(["wire", "wire", "boards", "barrier", "wall"]), site.pick([0, 6]))
    for maker, mean in ((shelter, 0.7), (digger, 0.25), (lambda s: vehicle(s, 0.6), 0.9)):
        for _ in site.some(mean * lot.length / 10):
            maker(site.at(u(0, lot.length), u(4, 25), yaw=site.pick([0, 90, u(0, 360)])))
    for _ in site.some(1):
        heap, size = Surface(TERRAIN, relief=0.15, fuzz=0.03, grain=0.6), u(2, 7)
        site.put(BALL, (u(0, lot.length), u(6, 20), -size / 8), (size, size, size / 1.6), heap)
    lot.scatter(thing, u(1, 6), 0, 20)
    lot.scatter(group, lot.people, 0, 15)
    lot.backdrop(26)


def park(lot: Lot) -> None:
    u = lot.site.between
    path, width = u(2, 15), u(1.5, 4)
    lot.cover(TERRAIN, 0, path)
    lot.cover(SIDEWALK, path, path + width)
    lot.cover(TERRAIN, path + width)
    lot.enclose(0.3)
    lot.scatter(group, lot.people * 0.7, path, path + width)
    for maker, mean in ((tree, 5), (bush, 4), (thing, 1), (pole, 0.6), (group, lot.people / 2)):
        lot.scatter(maker, u(0, mean), 0.5, 30)
    lot.backdrop(32)


def wood(lot: Lot) -> None:
    site, u = lot.site, lot.site.between
    lot.cover(TERRAIN, wild=True)
    lot.enclose(0.25)
    lot.scatter(lambda place: weeds(place, u(3, 20)), u(0, 1), 0, 6)
    edge = site.scale(0.5, 10)
    lot.scatter(tree, u(1, 7), edge, edge + 15)
    lot.scatter(tree, u(1, 3), edge + 15, 50)
    lot.scatter(lambda place: bush(place, 6), u(0, 7), edge + 1, edge + 8)
    lot.scatter(lambda place: undergrowth(place, u(3, 12), u(2, 6)), u(0, 2), edge + 1, edge + 10)
    lot.scatter(group, lot.people / 8, 0, 10)


def field(lot: Lot) -> None:
    site, u = lot.site, lot.site.between
    lot.cover(TERRAIN, wild=True)
    lot.enclose(0.3, site.pick(["rails", "wire", "posts", None]))
    lot.scatter(lambda place: weeds(place, u(3, 20)), u(0, 0.7), 0, 10)
    lot.scatter(lambda place: undergrowth(place, u(2, 10), u(1, 5)), u(0, 1), 2, 20)
    for maker, mean in ((bush, 2), (tree, 1), (thing, 0.5), (group, lot.people / 4)):
        lot.scatter(maker, u(0, mean), 0.5, 35)
    lot.scatter(tree, u(0, 4), 35, 65)


def side_road(lot: Lot) -> None:
    lot.cover(ROAD)
    _traffic(lot.site.at(lot.length / 2, NEAR / 2 + 4, yaw=90), lot.length / 2, NEAR / 2, lot.heavy)
    lot.scatter(group, lot.people / 2, 0, 4)


def _traffic(site: Site, half_width: float, reach: float, heavy: float) -> None:
    """Park vehicles along both edges of a road that runs along x, and let others drive on it."""
    u = site.between
    for side in (-1, 1):
        parked, x = site.pick([0, u(0, 0.4), u(0.3, 0.95)]), -reach
        y = side * (half_width - u(0.2, 1.2))
        while (x := x + u(5, 6.8)) < reach:
            if site.chance(parked):
                vehicle(site.at(x, y + u(-0.15, 0.15), yaw=90 + 90 * side + u(-3, 3)), heavy)
    for _ in site.some(site.scale(0.05, 1) * half_width * reach / 25):
        y = u(-1, 1) * max(half_width - 1.5, 0)
        place = site.at(u(-reach, reach), y, yaw=180 * (y > 0) + site.rng.normal(0, 5))
        cyclist(place) if site.chance(0.2) else vehicle(place, heavy)


def _pavement(lot: Lot, verge: float, walk: float, trees: float) -> None:
    """Add a `verge` of grass and a sidewalk behind it, with what stands on them."""
    site, u, width = lot.site, lot.site.between, verge + walk
    if verge:
        lot.cover(TERRAIN, 0, verge)
        lot.scatter(lambda place: bush(place, 1.5), site.pick([0, 0, 2]), verge / 2, verge / 2)
        if verge > 1 and site.chance(0.12):
            hedge(site.at(0, 0.2), lot.length * u(0.3, 1))
    if walk:
        lot.cover(SIDEWALK, verge, width)
        lot.scatter(group, lot.people * (0.5 + walk / 6), verge + 0.3, width - 0.3)
        lot.scatter(thing, u(0, 1.2), verge + 0.3, width)
        lot.scatter(lambda place: site.pick([two_wheeler, cyclist])(place), 0.12, verge, width)
        lot.scatter(shelter, 0.06 * (walk > 3), width - 1.2, width - 1.2)
    lot.scatter(tree, trees * (width > 2), 0.6, max(verge - 0.4, 0.9))
    lot.scatter(pole, u(0.2, 1), 0.3, site.pick([0.6, width + 0.3]))
    if site.chance(0.12 if walk else 0.3):
        kinds = ["rails", "pickets", "barrier", "barrier"] if walk else ["guardrail"]
        fence(site.at(0, u(-0.3, 0.5)), lot.length * (u(0.3, 1) if walk else 1), site.pick(kinds))


LOTS = (house, block, car_park, yard, park, wood, field, side_road)
# The odds of those lots, the road's least and most half width, and the chance of a sidewalk.
DISTRICTS = {
    "suburb": ((14, 1, 0.4, 0.2, 1, 1, 0.5, 1.5), (2.2, 5), 0.9),
    "town": ((2, 8, 1, 0.7, 1, 0.3, 0, 2), (3, 9), 1),
    "avenue": ((1, 4, 1, 0.5, 5, 2, 0.5, 1.5), (3.5, 10), 0.9),
    "works": ((0.3, 3, 4, 4, 1, 0.5, 1, 1.5), (3, 9), 0.7),
    "country": ((1, 0, 0.1, 0.3, 1, 6, 4, 0.3), (1.5, 7), 0.15),
}
DISTRICT_ODDS = ["suburb"] * 5 + ["town"] * 2 + ["avenue"] * 2 + ["works"] * 2 + ["country"] * 2


def build_place(site: Site, is_robot: bool) -> np.ndarray:
    """Build a scene, and return where on its ground (3,) the sensor's carrier stands."""
    u = site.between
    odds, half_widths, has_walks = DISTRICTS[site.pick(DISTRICT_ODDS)]
    half_width, people, heavy = u(*half_widths), site.scale(0.1, 1.5), site.scale(0.01, 0.25)
    y = u(-1, 1) * (half_width + 8 if is_robot else max(half_width - 2.5, 0.3))
    site.at(0, y).claim(0.7 if is_robot else 1.3, 0 if is_robot else 3)

    road = TERRAIN if half_width < 2.2 else ROAD  # a track
    ground(site.at(-EXTENT, 0), 2 * EXTENT, -half_width, half_width, road)
    if half_width > 7 and abs(y) > 2.3 and site.chance(0.6):
        island = Lot(site.at(u(-60, 5), -1, 0.13), u(20, 60), people, heavy)
        _pavement(island, *site.pick([(2.1, 0), (0, 2.1)]), site.pick([0, 1]))
    _traffic(site, half_width, NEAR + 10, heavy)
    Lot(site.at(-30, 0), 60, people, heavy).scatter(group, people / 10, -half_width, half_width)

    edges = []
    for side in (1, -1):
        walk = site.scale(0.7, 1.5 + half_width / 1.5) * site.chance(has_walks)
        verge = site.scale(0.8, 4) * site.chance(0.3 if walk else 1)
        kerb, trees = u(0.02, 0.18) if walk else u(-0.03, 0.08), site.pick([0, 0, u(0.3, 1.3)])
        row, x = site.at(0, side * half_width, yaw=90 - 90 * side), -EXTENT - u(0, 20)
        while x < EXTENT:
            kind = LOTS[site.rng.choice(len(LOTS), p=np.divide(odds, sum(odds)))]
            length = {house: u(10, 22), side_road: u(5, 14)}.get(kind, u(14, 40))
            if kind is side_road:
                kind(Lot(row.at(x, 0), length, people, heavy))
            else:
                _pavement(Lot(row.at(x, 0, kerb), length, people, heavy), verge, walk, trees)
                kind(Lot(row.at(x, verge + walk, kerb + u(-0.02, 0.08)), length, people, heavy))
            x += length
        edges.append(half_width + verge + walk)
    for end in (-1, 1):  # the road may end at a junction
        if site.chance(0.35):
            across = Lot(site.at(end * u(18, 60), end * 15, yaw=-90 * end), 30, people, heavy)
            building(across.site.at(15, 3), u(12, 30), 10, u(4, 15)) if site.chance(0.6) else None
            across.enclose(0.6)
            across.scatter(tree, 1, 0, 3)
    if site.chance(0.04):
        bridge, concrete = site.at(u(-30, 30), 0, u(4.5, 7), u(-20, 20)), masonry(site, BUILDING)
        bridge.put(BOX, lattice(0, np.arange(-60, 61, 8), 0.6), (u(3, 18), 8, 1.2), concrete)
        bridge.put(BOX, lattice(0, [edges[0], -edges[1]], -4), (3, 1, 8), concrete)

    shaped = _landscape(site, half_width, edges, roughness=u(0, 1) * (1.3 - has_walks))
    meshes = site.scene.meshes
    ends = np.cumsum([len(vertices) for vertices, _, _ in meshes])
    moved = np.split(shaped(np.concatenate([mesh[0] for mesh in meshes])), ends[:-1])
    meshes[:] = [(vertices, *mesh[1:]) for vertices, mesh in zip(moved, meshes, strict=True)]
    return shaped(np.array([[0, y, 0.1 * (abs(y) > half_width)]]))[0]


def _landscape(
    site: Site, half_width: float, edges: list[float], roughness: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Draw a function that bends the road, and lifts points (n, 3) onto hills and banks."""
    rng, u = site.rng, site.between
    wavelengths = np.array([150, 90, 50, 25, 14])
    turns, phases = rng.uniform(0, 2 * np.pi, (2, len(wavelengths)))
    waves = np.array([np.cos(turns), np.sin(turns)]) * 2 * np.pi / wavelengths
    heights = rng.normal(0, 0.0012 + 0.008 * roughness, len(wavelengths)) * wavelengths
    banks = [rng.normal(0.3, 0.5 + 3 * roughness) * site.chance(0.25 + roughness) for _ in edges]
    runs, camber, bend = (
        [abs(bank) * u(1.5, 4) + 1 for bank in banks],
        u(0, 0.025),
        rng.normal(0, 0.002),
    )

    def shaped(points: np.ndarray) -> np.ndarray:
        x, y, z = points.T
        z = z + np.sin(points[:, :2] @ waves + phases) @ heights
        z -= camber * np.minimum(y * y / half_width, half_width)
        for side, edge, bank, run in zip((1, -1), edges, banks, runs, strict=True):
            z += bank * ((side * y - edge) / run).clip(0, 1)
        return np.c_[x, y + bend * x * x, z]

    return shaped
