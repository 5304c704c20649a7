"""Renews the robot's copies of the files that it shares with rangeseg.

python -m examples.copy_to_robot
"""

import re
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
SHARED = (
    "dataset/geometry.py",
    "dataset/image/beam_rows.py",
    "dataset/sensor/drift.py",
    "dataset/sensor/ground.py",
    "modules/inference/objects.py",
)


def copies() -> dict[Path, str]:
    """Return each copy's text, in which the shared files import each other from their package."""
    names = "|".join(Path(name).stem for name in SHARED)
    return {
        CHECKOUT / "examples/robot/rangeseg_ros" / Path(name).name: re.sub(
            rf"from rangeseg[\w.]*\.({names}) ",
            r"from rangeseg_ros.\1 ",
            (CHECKOUT / name).read_text(),
        )
        for name in SHARED
    }


if __name__ == "__main__":
    for path, text in copies().items():
        path.write_text(text)
