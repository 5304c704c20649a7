"""Bars on a terminal, plain lines elsewhere, and log.txt."""

import re
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rangeseg.common import files
from rangeseg.common.text import counted, interactive, printable, say
from rangeseg.modules.training.observers import EpochEnd, Observer, Progress

# An entry of the log that belongs to a step, with its indented lines.
STEP_ENTRY = re.compile(r"^step (\d+):.*\n(?:  .*\n)*", re.MULTILINE)
# Without a terminal, the progress is printed this seldom.
QUIET_SECONDS = 30


class Console(Observer):
    """Prints the run's progress, and writes the same into log.txt."""

    def __init__(self, folder: Path, step: int) -> None:
        self.path = folder / "log.txt"
        old = self.path.read_text("utf-8", "replace") if self.path.exists() else ""
        old = old[: old.rfind("\n") + 1]  # a killed job may have left half a line
        kept = STEP_ENTRY.sub(lambda entry: entry[0] if int(entry[1]) <= step else "", old)
        files.write(self.path, kept)
        self.interactive = interactive()
        self.shown_at = time.monotonic()
        self.bar: tqdm[Any] | None = None

    def note(self, text: str, *, shown: bool = True) -> None:
        if shown:
            say(text)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(printable(text) + "\n")

    def _show(self, title: str, done: int, total: int, figures: str = "") -> None:
        if not self.interactive:
            return
        if self.bar is None or self.bar.desc != title:
            self.close()
            layout = "{desc} {bar} {n_fmt}/{total_fmt}{postfix}"
            self.bar = tqdm(
                desc=title, total=total, leave=False, bar_format=layout, dynamic_ncols=True
            )
        self.bar.set_postfix_str(figures, refresh=False)
        self.bar.update(done - self.bar.n)

    def progress(self, record: Progress) -> None:
        title = f"epoch {record.epoch}/{record.epochs}"
        figures = (
            f"loss {record.loss:.3f}, IoU {record.iou:.3f}, {record.scans_per_second:.1f} scans/s, "
            f"{tqdm.format_interval(record.seconds_left)} left"
        )
        self._show(title, record.done, record.steps, figures)
        if record.report:
            place = f"step {record.step}: {title}, batch {record.done}/{record.steps}"
            shown = not self.interactive and time.monotonic() - self.shown_at > QUIET_SECONDS
            self.shown_at = time.monotonic() if shown else self.shown_at
            self.note(f"{place}, lr {record.lr:.2e}, {figures}", shown=shown)

    def validating(self, done: int, total: int) -> None:
        self._show("validating", done, total)

    def epoch_end(self, record: EpochEnd) -> None:
        self.close()
        row, scores = record.history[-1], record.validation
        lines = [
            f"step {row['step']}: end of epoch {row['epoch']}; training loss "
            f"{row['train_loss']:.3f}, pixel mIoU {row['train_iou']:.3f}"
        ]
        headline = f"epoch {row['epoch']}: training loss {row['train_loss']:.3f}"
        if scores:
            seen = " on SEEN DATA" if scores.overlaps_training else ""
            lines.append(
                f"validation{seen}: loss {scores.loss:.3f}, point mIoU "
                f"{scores.points.miou:.4f}, pixel mIoU {scores.pixels.miou:.4f}, "
                f"accuracy {scores.points.accuracy:.4f}, on {counted(scores.scans, 'scan')}"
            )
            headline += f", validation mIoU {scores.points.miou:.4f}{seen}"
            lines += str(scores.points).splitlines()
        if record.saved:
            lines.append(f"saved {', '.join(record.saved)}")
        say(headline)
        self.note("\n  ".join(lines), shown=False)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None
