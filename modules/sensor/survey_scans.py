"""The few scans on which a sensor is measured."""

from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.scan import Scan, ScanRef
from rangeseg.modules.sensor.survey import MIN_RETURNS

MAX_SCANS = 12
ENOUGH_POINTS = 600_000


def sample_scans(refs: list[ScanRef], sensor: Sensor) -> dict[str, Scan]:
    """By their names, from all over `refs`. Empty ones give way to others."""
    plain = sensor.model_copy(update={"rows": "angle"})
    candidates = spread(list(range(len(refs))), 4 * MAX_SCANS)
    # Every eighth first, so that wherever this stops, the sample is spread out.
    indices = [index for start in (0, 4, 2, 6, 1, 3, 5, 7) for index in candidates[start::8]]
    # The first scan's followers come next, since files may hold the parts of a turn by turns.
    order = [refs[index] for index in dict.fromkeys([*range(min(4, len(refs))), *indices])]
    scans: dict[str, Scan] = {}
    for ref in order:
        scan = ref.read(plain)
        if (abs(scan.xyz) > 0).any(1).sum() >= MIN_RETURNS:
            scans[ref.source] = scan
        if len(scans) == MAX_SCANS or (
            len(scans) >= 7 and sum(map(len, scans.values())) > ENOUGH_POINTS
        ):
            break
    if not scans:
        raise UserError(f"{refs[0].source} and the scans beside it have next to no returns.")
    return scans
