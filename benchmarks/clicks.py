"""`rangeseg label` on the five drives of nuscenes-199, with a simulated user.

    labels    the labels' mIoU by the number of clicks, also if one click in twenty is wrong
    interval  how often the interval of 200 random points holds the true accuracy
    model     the pooled mIoU-10 of `small` trained on the labels of 200 clicks, and on true ones
    speed     the start, a click and the memory, also for a simulated drive ten times as long

The user knows the true labels, and clicks into the middle of the ten worst patches at a time. A
patch of a rare class counts for more.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import product
from pathlib import Path
from urllib.request import urlopen

import numpy as np

from benchmarks import runs
from rangeseg.common.streams import cores
from rangeseg.common.text import table
from rangeseg.dataset.formats.labels import read_labels
from rangeseg.dataset.geometry import connected, moved
from rangeseg.dataset.simulate.drive import drive_scans, write_drive
from rangeseg.modules.labelling.clicks import open_session
from rangeseg.modules.labelling.clicks.checking import Tally, accuracy, next_question
from rangeseg.modules.labelling.clicks.groups import in_cubes, means
from rangeseg.modules.labelling.clicks.journal import Action
from rangeseg.modules.labelling.clicks.output import write_labels
from rangeseg.modules.predict.load_labeller import LabellerOptions

NAME = "nuscenes-199"
DRIVES, CHOSEN_ON = runs.SETS[NAME].places, (1, 2)
STOPS, AT_A_TIME = (0, 100, 200, 400), 10


class User:
    """Labels one drive in a session of its own."""

    def __init__(self, root: Path, number: int, folder: Path, mistakes: float = 0) -> None:
        self.drive, self.mistakes = root / f"sequences/{number:02d}", mistakes
        self.rng = np.random.default_rng(number)
        folder.mkdir(parents=True, exist_ok=True)
        given = [str(root / "data.yaml")], self.drive / "poses.txt", None, LabellerOptions()
        self.session = session = open_session(self.drive, folder, None, *given)
        session.begin()
        drive, classes = session.tiled.drive, session.classes
        scans = list(map(drive.reader.scan, drive.refs))
        ids = np.concatenate(list(map(read_labels, sorted(self.drive.glob("labels/*.label")))))
        truth = classes.to_classes(ids, self.drive)
        pairs = zip(drive.recordings[0].poses, scans, strict=True)
        xyz = np.hstack([moved(pose, scan.xyz.T.astype(float)) for pose, scan in pairs]).T
        self.starts, self.every = np.cumsum([0, *map(len, scans)]), truth
        self.scored = np.flatnonzero(~classes.ignored[truth])
        self.truth, xyz = truth[self.scored], xyz[self.scored] - xyz.mean(0)
        # The user sees the drive in cubes of half a metre. Each class has a storey of its own.
        storeys = xyz + np.outer(self.truth, [0, 0, 200])
        self.cube = in_cubes(storeys / 0.5)
        self.places, self.kinds = means(self.cube, storeys), np.zeros(self.cube.max() + 1, int)
        self.kinds[self.cube] = self.truth
        size = np.sqrt(np.bincount(self.cube))
        self.worth = size / (np.bincount(self.kinds, size)[self.kinds] + 500) ** 0.6

    def labels(self) -> np.ndarray:
        """Return the class of each point that has a true one. One without a label gets 0."""
        frames = range(len(self.starts) - 1)
        return np.concatenate(list(map(self.session.classes_of, frames)))[self.scored].clip(0)

    def confusion(self) -> np.ndarray:
        count = self.session.classes.count
        return np.bincount(self.truth * count + self.labels(), None, count**2).reshape(count, -1)

    def click(self, count: int) -> None:
        for _ in range(count // AT_A_TIME):
            is_wrong = self.labels() != self.truth
            wrong = np.flatnonzero((means(self.cube, is_wrong) > 0.5) & (self.worth > 0))
            patch, clicks = connected(self.places[wrong].T / 0.6), []
            worth = np.bincount(patch, self.worth[wrong])
            for _ in range(AT_A_TIME):
                cubes = wrong[patch == (worst := worth.argmax())]
                middle = np.average(self.places[cubes], 0, self.worth[cubes])
                cube = cubes[np.linalg.norm(self.places[cubes] - middle, axis=1).argmin()]
                # Others of that class may now be mended too, and no place is clicked twice.
                worth[np.unique(patch[self.kinds[wrong] == self.kinds[cube]])] *= 0.6
                worth[worst], self.worth[cube] = 0, 1e-12
                point = self.rng.choice(np.flatnonzero((self.cube == cube) & is_wrong))
                slips = self.rng.random() < self.mistakes
                kind = self.rng.choice(np.unique(self.kinds)) if slips else self.kinds[cube]
                clicks.append(self._action("click", self.scored[point], kind))
            self.session.add(clicks)

    def _action(self, kind: str, slot: int, number: int) -> Action:
        frame = int(self.starts.searchsorted(slot, "right")) - 1
        at = self.session.point(frame, int(slot - self.starts[frame]))
        return Action(do=kind, id=int(self.session.classes.ids[number]), at=[at])

    def check(self, count: int, seed: int) -> tuple[float, float, float]:
        """Answer so many questions, return the score with its interval, and undo the answers."""
        session = self.session
        session.journal.seed = seed
        for _ in range(count):
            question = next_question(session)
            slot = self.starts[question.frame] + question.point
            session.journal.add([self._action("answer", slot, self.every[slot])])
        score = accuracy([Tally.of(session)])
        session.journal.add([Action(do="undo")] * count)
        return score


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def confusions(root: Path, number: int, output: Path, mistakes: float) -> list[np.ndarray]:
    user, counts = User(root, number, fresh(output / f"labels-{number}-{mistakes}"), mistakes), []
    for more in np.diff(STOPS, prepend=0):
        user.click(more)
        counts.append(user.confusion())
    return counts


def miou(counts: np.ndarray) -> float:
    """Return the mean IoU of the classes that have 1,000 points."""
    right, true = counts.diagonal(), counts.sum(1)
    return float(np.mean((right / (true + counts.sum(0) - right).clip(1))[true >= 1000]))


def labels(root: Path, output: Path) -> str:
    rows = []
    for mistakes in (0, 0.05):
        with ProcessPoolExecutor(cores()) as pool:
            jobs = {n: pool.submit(confusions, root, n, output, mistakes) for n in DRIVES}
        for drives in (DRIVES, [number for number in DRIVES if number not in CHOSEN_ON]):
            totals = np.sum([jobs[number].result() for number in drives], 0)
            rows.append([f"{drives}, {mistakes:.0%} wrong", *(f"{miou(t):.3f}" for t in totals)])
    return table(["drives", *(f"{stop} clicks" for stop in STOPS)], rows)


def after_200_clicks(root: Path, number: int, output: Path) -> User:
    user = User(root, number, output / f"clicked-{number}")
    user.click(200 - len(user.session.journal.done))
    return user


def trials(root: Path, number: int, output: Path) -> list[tuple[bool, float]]:
    user = after_200_clicks(root, number, output)
    true = np.mean(user.labels() == user.truth)
    scores = [user.check(200, 100 * number + seed) for seed in range(20)]
    return [(least <= true <= most, most - least) for _, least, most in scores]


def interval(root: Path, output: Path) -> str:
    with ProcessPoolExecutor(cores()) as pool:
        jobs = {number: pool.submit(trials, root, number, output) for number in DRIVES}
    rows = []
    for number, job in jobs.items():
        holds, widths = np.transpose(job.result())
        rows.append([number, f"{holds.sum():.0f}", f"{widths.mean():.1%}", f"{widths.max():.1%}"])
    return table(["drive", "holds, of 20", "mean width", "widest"], rows)


def model(root: Path, output: Path) -> str:
    for number in DRIVES:
        user = after_200_clicks(root, number, output)
        write_labels(user.session, user.drive, None)
    jobs, data_set = {}, runs.SETS[NAME]
    with ThreadPoolExecutor(cores()) as pool:
        for source, valid in product(("clicked", "true"), data_set.folds):
            settings = [*data_set.settings(valid, seed=0), *runs.length(1300)]
            if source == "clicked":
                folders = [str(output / f"clicked-{n}") for n in DRIVES if n not in valid]
                settings += ["split.train=[]", f"split.assisted={json.dumps(folders)}"]
            arguments = ["-c", "small", "-d", root / "data.yaml", "--set", *settings]
            job = pool.submit(runs.trained, output / f"model-{source}-{valid[0]}", arguments)
            jobs.setdefault(source, []).append(job)
    return runs.scores(NAME, jobs)


def timed(drive: Path, folder: Path) -> list[str]:
    """Open the page's server, click 30 times in each tile, and finish. Linux only."""
    command = [sys.executable, "-m", "rangeseg", "label", drive, "-o", fresh(folder)]
    command += ["--poses", drive / "poses.txt", "--no-browser"]
    began, rng, seconds = time.monotonic(), np.random.default_rng(0), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        address = re.findall(r"http\S+", server.stdout.readline())[0]

        def ask(path: str, **action: object) -> bytes:
            with urlopen(address + path, json.dumps(action).encode() if action else None) as answer:
                return answer.read()

        state = json.loads(ask("state"))
        ask("dots"), ask("colours")
        start, ids = time.monotonic() - began, [entry["id"] for entry in state["classes"]]
        for tile in range(state["tiles"]):
            dots = len(ask(f"colours?tile={tile}")) // 4
            for dot in rng.integers(dots, size=200 if tile == 0 else 30).tolist():
                began = time.monotonic()
                ask(f"act?tile={tile}", do="click", dot=dot, id=ids[rng.integers(1, len(ids))])
                ask(f"colours?tile={tile}")
                seconds.append(time.monotonic() - began)
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]
        ask("finish", do="finish")
        began = time.monotonic()
        server.communicate()
    last = (f"{value:.3f}" for value in (np.median(seconds[-30:]), np.quantile(seconds, 0.99)))
    ends = f"{int(peak) / 1024:,.0f}", f"{time.monotonic() - began:.0f}"
    return [str(state["tiles"]), f"{start:.1f}", *last, *ends]


def speed(root: Path, output: Path) -> str:
    drives = {"nuScenes, 40 frames": root / "sequences/06"}
    for frames in (40, 400):
        drives[f"simulated, {frames} frames"] = folder = output / f"simulated-{frames}"
        if not (folder / "poses.txt").exists():
            write_drive(folder, drive_scans(0, frames, step=2.5, hard=True))
    rows = [[name, *timed(drive, output / "timed")] for name, drive in drives.items()]
    header = "drive", "tiles", "start, s", "last clicks, s", "99th percentile", "MiB", "writing, s"
    return table(header, rows)


def main() -> None:
    parts = {part.__name__: part for part in (labels, interval, model, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, default=runs.DATA, help="holds the data sets")
    parser.add_argument("-o", "--output", type=Path, default=Path("logs/clicks"))
    flags = parser.parse_args()
    output = flags.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    for name in flags.parts:
        print(parts[name](runs.unpacked(NAME, flags.data.resolve(), output), output), flush=True)


if __name__ == "__main__":
    main()
