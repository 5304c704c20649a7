"""A resume reads no unchanged label again, and may change the learning rate."""

import json
import os

import numpy as np
import pytest

from rangeseg import UserError, train
from rangeseg.dataset.sampling import samples
from rangeseg.dataset.truth import Truth
from rangeseg.modules.training import run as run_module
from rangeseg.modules.training.trainer import Trainer
from tests.helpers import TINY, history, same_weights, signal_at

pytestmark = pytest.mark.slow


@pytest.fixture
def stopped(own_streets, tmp_path, monkeypatch):
    def start(*settings, name="run", stop=True):
        overrides = [*TINY, "train.epoch_steps=6", "train.sampler=balanced", *settings]
        with monkeypatch.context() as patch:
            if stop:
                signal_at(patch, Trainer, "step", 2)
            return train(
                "small", own_streets, logs=tmp_path / "logs", name=name, overrides=overrides
            ).folder

    return start


@pytest.mark.parametrize("cache", ["whole", "cut", "gone"])
def test_unchanged_files_are_not_read_and_the_run_stays_exact(stopped, monkeypatch, cache):
    monkeypatch.setattr(run_module, "QUICKLY_SEARCHED", 0)
    wide = "dataset.sensor.img_prop={width: 128, height: 64}"
    whole, run = stopped(wide, name="whole", stop=False), stopped(wide)
    objects = run / "objects.npz"
    assert objects.exists() and not (whole / "objects.npz").exists()
    if cache == "whole":
        monkeypatch.delattr(samples, "cutouts")
    elif cache == "cut":
        objects.write_bytes(objects.read_bytes()[:-100])
    else:
        objects.unlink()
    monkeypatch.delattr(Truth, "_read")
    assert train(resume=run).finished and not objects.exists()
    assert same_weights(whole, run) and history(whole) == history(run)


def test_a_label_file_of_the_same_size_with_a_new_id_is_noticed(stopped, own_streets):
    run, label = stopped(), own_streets.parent / "sequences/00/labels/000004.label"
    ids = np.fromfile(label, "<u4")
    ids[0] = 77
    ids.tofile(label)
    os.utime(label, (1e9, 1e9))  # as when an older copy is put back
    with pytest.raises(UserError, match=r"000004.label holds the label ids \[77\]"):
        train(resume=run)


def test_a_scan_that_lost_its_labels_stays_out_at_the_next_resume(stopped, own_streets):
    run = stopped("skip_unlabelled=true")
    (own_streets.parent / "sequences/00/labels/000004.label").unlink()
    for epochs in (1, 2):
        assert train(resume=run, overrides={"train.max_epochs": epochs}).finished
    assert (run / "log.txt").read_text().count("scans: 9 to train") == 2


def test_the_learning_rate_changes_on_resume_and_parts_the_run_from_others(stopped, cli, tmp_path):
    lower = "optimizer.one_cycle.max_lr=0.002"
    from_the_start, run = stopped(lower, "train.seed=1", name="low", stop=False), stopped()
    unused = ["--set", "optimizer.cosine.max_lr=0.002"]
    assert "no effect with the schedule one_cycle" in cli("train", "--resume", run, *unused, code=2)
    assert "from 0.01 to 0.002 after step 2" in cli("train", "--resume", run, "--set", lower)
    assert history(run)[0]["lr"] == history(from_the_start)[0]["lr"]
    cli("compare", "logs", "--json", "table.json")
    groups = json.loads((tmp_path / "table.json").read_text())["groups"]
    assert [list(group["differences"]) for group in groups] == [["changed on resume"]] * 2


def test_a_second_data_file_is_refused(cli):
    assert "given twice" in cli("train", "-c", "res", "-d", "a.yaml", "-d", "b.yaml", code=2)
