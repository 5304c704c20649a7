"""`train --demo`: simulate streets, then train on them like on any other data."""

import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from rangeseg.common.device import choose_device
from rangeseg.common.text import say
from rangeseg.dataset.simulate.streets import write_streets
from rangeseg.modules.checkpoint.run_folder import RunFolder
from rangeseg.modules.configure import configure
from rangeseg.modules.training.run import train

SCANS = (24, 8)  # to train and to validate
SETTINGS = [
    "train.max_epochs=2",
    "train.epoch_steps=120",
    "train.workers=0",
    "dataset.sensor.img_prop.width=1024",
]


def demo(logs: str, name: str | None, overrides: Sequence[str], device: str | None) -> bool:
    """Simulate street scans and train `small` on them. Return False if a signal stopped it."""
    settings = [*SETTINGS, *overrides]
    configure("small", "semantic-kitti", settings)  # refuses a bad --set at once
    choose_device(device)
    name = name or time.strftime("demo-%Y-%m-%d-%H%M%S")
    folder, scans = Path(logs, name), Path(logs, f"{name}-scans")
    for place in (folder, scans):
        RunFolder(place).refuse_if_used()

    say(f"Simulating {sum(SCANS)} labelled street scans into {scans}")
    data = write_streets(scans, *SCANS)
    result = train("small", data, logs=logs, name=name, overrides=settings, device=device)
    if not result.finished:
        return False
    picture = max(folder.glob("predictions/*_0.png"), default=folder / "curves.png")
    run_name, report = shlex.quote(str(folder)), shlex.quote(str(folder / "report.html"))
    say(
        "\nThese scans are simulated, so the scores say nothing about real ones.\n"
        f"Look at {picture}, then try:\n"
        f"  rangeseg evaluate {run_name} --html {report}\n"
        f"  tensorboard --logdir {run_name}\n"
        "On your own scans:\n"
        "  rangeseg init YOUR_FOLDER -o mine\n"
        "  rangeseg train -c mine/arch.yaml -d mine/data.yaml --minutes 5"
    )
    return True
