"""People who stand, walk, sit, bend, lie or ride, and what they carry."""

import numpy as np

from benchmarks.starter.shapes import (
    BALL,
    BOX,
    CONE,
    CUSHION,
    CYCLIST,
    PERSON,
    STICK,
    TAPER,
    Site,
    Surface,
)
from benchmarks.starter.vehicles import two_wheeler

# The angles forwards from hanging down of the thigh, the shin, the upper arm and the forearm, and
# that by which the back leans. A stride is added to one side's limbs, and taken from the other's.
POSES = {
    "standing": ((0, 0, 0, 15, 0), 4),
    "walking": ((5, -10, 0, 25, 4), 28),
    "holding": ((0, -3, 10, 100, 3), 15),
    "bending": ((15, -10, 20, 40, 55), 10),
    "sitting": ((85, 0, 15, 70, 0), 8),
    "crouching": ((100, -50, 30, 60, 30), 10),
    "riding": ((45, -15, 45, 65, 28), 22),
}
ON_FOOT = [*["walking"] * 9, *["standing"] * 5, *["holding"] * 3, "bending", "sitting", "crouching"]
SIDES = np.array([-1, 1])


def _limbs(starts: np.ndarray, length: float, degrees: np.ndarray, spread: float) -> np.ndarray:
    """Return the ends (2, 3) of a right and a left limb that swing forwards from their starts."""
    angles = np.radians(degrees)
    return starts + length * np.c_[np.sin(angles), SIDES * spread, -np.cos(angles)]


def _figure(site: Site, pose: str, label: int, hips_at: float | None = None) -> None:
    u, (angles, longest_stride) = site.between, POSES[pose]
    thigh, shin, arm, forearm, lean = np.add(angles, site.rng.normal(0, 5, 5))
    stride, bulk = SIDES * u(-1, 1) * longest_stride, u(0.85, 1.4)
    cloth = Surface(label, site.scale(0.04, 0.5), u(0, 0.12), relief=u(0, 0.04), grain=0.15)
    legs = cloth._replace(brightness=site.scale(0.02, 0.4))

    hips = np.c_[[0, 0], SIDES * 0.09, [0, 0]]
    knees = _limbs(hips, 0.45, thigh + stride, u(0, 0.1))
    feet = _limbs(knees, 0.45, shin + stride, u(0, 0.08))
    site = site.at(0, 0, hips_at or 0.04 - feet[:, 2].min())
    site.rods(TAPER, hips, knees, 0.19 * bulk, legs)
    site.rods(TAPER, knees, feet, 0.14 * bulk, legs)
    site.put(BOX, np.add(feet, (0.05, 0, 0)), (0.26, 0.1, 0.08), legs)
    if site.chance(0.15):  # a skirt or a coat
        site.put(TAPER, (0, 0, -0.15), (0.36 * bulk, 0.46, u(0.4, 0.9)), cloth)

    back = site.at(0, 0, pitch=lean)
    back.put(CUSHION, (0, 0, 0.25), (0.24 * bulk, 0.2 + 0.17 * bulk, 0.68), cloth)
    back.put(BALL, (0.02, 0, 0.7), (0.22, 0.18, 0.28), cloth._replace(brightness=0.15))
    shoulders = np.c_[[0, 0], SIDES * (0.12 + 0.08 * bulk), [0.53, 0.53]]
    elbows = _limbs(shoulders, 0.31, arm + lean - 0.7 * stride, u(0.05, 0.3))
    hands = _limbs(elbows, 0.36, forearm + lean - stride + site.rng.normal(0, 20, 2), 0)
    back.rods(TAPER, np.r_[shoulders, elbows], np.r_[elbows, hands], 0.115 * bulk, cloth)
    if site.chance(0.25):
        back.put(CUSHION, (-0.2, 0, 0.3), (u(0.12, 0.25), 0.3, u(0.3, 0.5)), cloth)
    if site.chance(0.2):
        back.put(CUSHION, hands[0] - (0, 0, 0.15), (0.35, 0.14, 0.32), cloth)
    if site.chance(0.03):
        back.put(CONE, (0.1, 0, 1.05), (1, 1, 0.22), cloth)
        back.put(STICK, (0.15, 0, 0.7), (0.03, 0.03, 0.7), cloth)


def person(site: Site) -> None:
    if not site.claim(0.3):
        return
    size = site.between(0.55, 0.85) if site.chance(0.06) else site.between(0.87, 1.07)
    site = site.at(0, 0, yaw=site.between(0, 360), size=size)
    if site.chance(0.015):
        _figure(site.at(0, 0, 0.14, pitch=site.pick([-90, 90])), "standing", PERSON)
    else:
        _figure(site, site.pick(ON_FOOT), PERSON)


def group(site: Site) -> None:
    """Add one person, or a few who are together."""
    person(site)
    for _ in site.some(site.pick([0, 0, 1, 2])):
        person(site.at(site.between(-1.2, 1.2), site.between(-0.8, 0.8)))


def cyclist(site: Site) -> None:
    if site.claim(0.4, 1):
        two_wheeler(site, CYCLIST)
        _figure(site.at(-0.25, 0), "riding", CYCLIST, hips_at=site.between(0.88, 1))
