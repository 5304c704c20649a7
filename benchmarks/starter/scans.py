"""Simulated scans as training batches. A limited number of them is kept in a folder."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.starter.scanning import Returns, simulate
from benchmarks.starter.sensors import KINDS
from rangeseg.common import files

SHARES = np.array([kind.share for kind in KINDS.values()]) / sum(k.share for k in KINDS.values())


@dataclass(frozen=True)
class Scans:
    """The scans of all kinds of sensor. Each is a function of its kind and its number."""

    folder: Path
    count: int  # of all kinds together; with 0 there is no end, and none is kept

    def count_of(self, kind: str) -> int:
        return max(8, round(self.count * SHARES[list(KINDS).index(kind)])) if self.count else 2**31

    def all(self) -> list[tuple[str, int]]:
        """Return the kind and the number of each scan that is kept, with the kinds in turns."""
        pairs = [(kind, n) for kind in KINDS if self.count for n in range(self.count_of(kind))]
        return sorted(pairs, key=lambda pair: pair[1] / self.count_of(pair[0]))

    def keep(self, kind: str, number: int) -> Path:
        if not (path := self.folder / f"{kind}-{number}.npz").exists():
            with files.atomic(path) as temporary, temporary.open("wb") as file:
                np.savez(file, *_simulated(kind, number))
        return path

    def read(self, kind: str, number: int) -> Returns:
        if not self.count:
            return _simulated(kind, number)
        with np.load(self.keep(kind, number)) as arrays:
            return Returns(*arrays.values())


def _simulated(kind: str, number: int) -> Returns:
    return simulate(KINDS[kind], [list(KINDS).index(kind), number])
