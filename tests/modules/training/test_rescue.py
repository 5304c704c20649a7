"""Whatever ends a run, its sound steps are saved, and it goes on."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from torch import nn

from rangeseg import UserError, train
from rangeseg.common.errors import RunError
from rangeseg.config.arch import Train
from rangeseg.dataset.sampling.epoch_plan import EpochPlan
from rangeseg.modules.checkpoint.run_folder import RunFolder
from rangeseg.modules.training.observers.console import Console
from rangeseg.modules.training.step import TrainStep
from tests.helpers import TINY, TINY_IMAGE, history, same_weights, stored

pytestmark = pytest.mark.slow


def small_network(fail_at=None):
    """Its pass number `fail_at` raises, after batch norm has moved its statistics."""

    class Net(nn.Sequential):
        passes = 0

        def forward(self, x):
            logits = super().forward(x)
            self.passes += self.training
            if self.training and self.passes == fail_at:
                raise ValueError("my own bug")
            return logits

    return lambda channels, classes: Net(nn.Conv2d(channels, classes, 1), nn.BatchNorm2d(classes))


def test_an_exception_in_a_users_network_loses_no_step(streets, tmp_path):
    options = {"logs": tmp_path, "overrides": [*TINY_IMAGE, "train.accumulate=2"]}
    whole = train("res", streets, name="whole", network=small_network(), **options).folder
    with pytest.raises(ValueError, match="my own bug") as caught:
        train("res", streets, name="run", network=small_network(fail_at=8), **options)
    folder = tmp_path / "run"
    assert stored(folder)["state"]["step"] == 3 and "--resume" in caught.value.__notes__[0]
    assert "ValueError: my own bug" in (folder / "log.txt").read_text()
    train(resume=folder, network=small_network())
    assert same_weights(whole, folder) and history(whole) == history(folder)


def test_half_changed_weights_are_not_saved(streets, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainStep, "_update_average", lambda _, step: 1 / (step - 3))
    with pytest.raises(ZeroDivisionError) as caught:
        train("res", streets, logs=tmp_path, name="run", overrides=TINY)
    assert stored(tmp_path / "run")["state"]["step"] == 0
    assert "up to step 0" in caught.value.__notes__[0]


def test_an_epochs_end_that_failed_is_repeated_whole(streets, tmp_path, monkeypatch):
    save = RunFolder.save

    def no_best(folder, name, content):
        if name == "best.pt":
            raise RunError("no room")
        save(folder, name, content)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="no room"):
        patch.setattr(RunFolder, "save", no_best)
        train("res", streets, logs=tmp_path, name="run", overrides=TINY)
    assert stored(tmp_path / "run")["state"]["done"] == 5
    assert len(train(resume=tmp_path / "run").history) == 1 and (tmp_path / "run/best.pt").exists()


@pytest.mark.parametrize("layout", ["semantic-kitti", "folder"])
@pytest.mark.parametrize("remedy", ["removed", "mended"])
def test_a_run_goes_on_after_a_damaged_scan(
    own_streets, cli, tmp_path, monkeypatch, layout, remedy
):
    # The scan that is read last, so that there are steps to lose.
    frame = EpochPlan(10, Train(batch_size=2)).order(0)[-1]
    scan = own_streets.parent / f"sequences/00/velodyne/{frame:06d}.bin"
    whole, settings = scan.read_bytes(), [*TINY, f"layout={layout}"]
    if layout == "folder":
        names = sorted(str(p.relative_to(own_streets.parent)) for p in scan.parent.iterdir())
        settings += [f"split.train={names}", "split.valid=sequences/01"]
    with monkeypatch.context() as patch:
        patch.setattr(Console, "progress", lambda *_: scan.write_bytes(whole[:-3]))
        text = cli("train", "-c", "res", "-d", own_streets, "-n", "run", "--set", *settings, code=2)
    folder = tmp_path / "logs/run"
    assert f"error: {scan}" in text and "rangeseg train --resume logs/run" in text
    assert stored(folder)["state"]["step"] == 4
    assert str(scan) in cli("train", "--resume", folder, code=2)

    if remedy == "removed":
        scan.unlink()
    else:
        scan.write_bytes(whole)
    assert "no longer bit-exact" in cli("train", "--resume", folder, "--set", "train.max_epochs=2")
    assert len(history(folder)) == 2 and len(stored(folder)["trained_on"]) == 10


def test_copied_scans_are_the_same_run_and_a_new_one_is_not(own_streets, cli, tmp_path):
    cli("train", "-c", "res", "-d", own_streets, "-n", "run", "--set", *TINY)
    copy = shutil.copytree(own_streets.parent, tmp_path / "copy", copy_function=shutil.copy)
    assert "bit-exact" not in cli("train", "--resume", "logs/run", "--root", copy)
    for path in list(copy.glob("sequences/01/*/000000.*")):
        shutil.copy(path, path.with_stem("000099"))
    assert "01/000099 is new" in cli("train", "--resume", "logs/run", "--root", copy, code=2)


def test_a_passing_fault_of_the_disk_condemns_no_checkpoint(streets, tmp_path, monkeypatch):
    folder = train("res", streets, logs=tmp_path, overrides=TINY).folder
    before, read = (folder / "last.pt").read_bytes(), Path.read_bytes

    def stale(path):
        if path.name == "last.pt":
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return read(path)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="Stale"):
        patch.setattr(Path, "read_bytes", stale)
        train(resume=folder)
    assert (folder / "last.pt").read_bytes() == before and not (folder / "damaged.pt").exists()


def test_an_in_place_mistake_in_a_users_network_is_not_hidden(streets, tmp_path):
    class Net(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x).relu()
            y += 1
            return y

    with pytest.raises(RuntimeError, match="inplace operation"):
        train(
            "res", streets, logs=tmp_path, overrides=TINY_IMAGE, network=lambda i, o: Net(i, o, 1)
        )


def test_the_time_left_counts_validation(streets, tmp_path, monkeypatch):
    records = []
    monkeypatch.setattr(Console, "progress", lambda _, record: records.append(record))
    train("res", streets, logs=tmp_path, overrides=TINY)
    assert records[-1].done == records[-1].steps and records[-1].seconds_left > 0
