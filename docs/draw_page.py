"""Draws images/page.png: `python -m docs.draw_page`. It needs Chromium."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from rangeseg.dataset.simulate.drive import drive_scans, write_drive
from tests.page import browser_tab, press, serving, settled

CLICKS_EACH = 8


def draw(folder: Path, picture: Path) -> None:
    """Click a few times on each class of a simulated drive, and photograph the page."""
    drive = write_drive(folder / "drive", drive_scans(3, 30, step=2.5, hard=True))
    rng, rows = np.random.default_rng(0), ["scan,point,id"]
    for path in sorted(drive.glob("labels/*"))[:: 30 // CLICKS_EACH]:
        ids = np.fromfile(path, "<u4") & 0xFFFF
        rows += [f"{path.stem},{rng.choice(np.flatnonzero(ids == i))},{i}" for i in np.unique(ids)]
    (folder / "clicks.csv").write_text("\n".join(rows))
    command = ["label", drive, "-o", folder / "clicks"]
    subprocess.run(
        [sys.executable, "-m", "rangeseg", *command, "--replay", folder / "clicks.csv"], check=True
    )
    with serving(*command) as server, browser_tab(1280, 720) as tab:
        tab.goto(server.address)
        settled(tab)
        tab.mouse.move(780, 340)
        tab.mouse.wheel(0, -250)
        press(tab, "Shift+1")
        tab.mouse.move(925, 362)
        tab.wait_for_timeout(1000)
        tab.screenshot(path=picture)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        draw(Path(temporary), Path(__file__).parent / "images" / "page.png")
