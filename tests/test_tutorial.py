"""The manual's way from a bag to a second round, with its commands as they are written."""

import os
import shlex
import subprocess
import sys

import numpy as np

from rangeseg.dataset.simulate.streets import PERSON, street_scan
from tests.bags import cloud, name_of, write_mcap, xyzi
from tests.editors import read_pcd, save_as_hitachi, xyz_of
from tests.helpers import CHECKOUT, history, stored
from tests.test_manual import blocks, text_of


def test_from_a_bag_to_a_second_round(tmp_path):
    scans = [street_scan(seed, columns=128) for seed in range(24)]
    truth = {name_of(index): scan.labels for index, scan in enumerate(scans)}
    messages = [cloud(xyzi(np.c_[s.xyz, s.intensity]), i) for i, s in enumerate(scans)]
    write_mcap(tmp_path / "drive.mcap", messages)

    tutorial = text_of("labelling.md").partition("\n## Bags")[0]
    scripts = [content for _, content in blocks(tutorial)]
    assert "".join(scripts).count("\n") <= 10
    steps = iter(scripts)

    def run_next_step():
        prelude = f'rangeseg() {{ {shlex.quote(sys.executable)} -m rangeseg "$@"; }}\n'
        line, environment = ["bash", "-ec", prelude + next(steps)], {"PYTHONPATH": str(CHECKOUT)}
        subprocess.run(line, cwd=tmp_path, env=os.environ | environment, check=True)

    def label(source, target, left_out=None):
        paths = list(tmp_path.glob(f"{source}/*.pcd"))
        for path in paths:
            labels = np.where(truth[path.stem] == left_out, 0, truth[path.stem])
            save_as_hitachi(tmp_path / target / path.name, xyz_of(read_pcd(path)[0]), labels)
        return {path.stem for path in paths}

    def edit(name, old, new):
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new))

    run_next_step()
    first = label("scans/round1", "scans/round1/labels", left_out=PERSON)
    run_next_step()
    edit("mine/data.yaml", "class_10", "car")
    edit("mine/arch.yaml", "max_epochs: 10", "max_epochs: 1")
    edit("mine/arch.yaml", "epoch_steps: 400", "epoch_steps: 40")
    run_next_step()
    run_next_step()
    second = label("proposals", "next/labels")
    run_next_step()

    assert next(steps, None) is None and len(first) == len(second) == 10 and not first & second
    assert len(stored(tmp_path / "logs/round2")["trained_on"]) == 18
    scores = history(tmp_path / "logs/round2")[-1]
    assert {"car", "class_30"} < scores["valid_class_iou"].keys() and scores["valid_acc"] > 0.7
    assert all((tmp_path / name).stat().st_size for name in ("proposals.html", "report.html"))
