"""`train --seeds`."""

import subprocess

import pytest

from rangeseg import train
from rangeseg.modules.training.trainer import Trainer
from tests.helpers import TINY, command, history, same_weights, signal_at

pytestmark = pytest.mark.slow


@pytest.fixture
def flags(streets):
    return ["train", "-c", "res", "-d", streets, "-n", "x", "--set", *TINY]


def test_each_run_is_that_of_its_seed_alone_also_after_a_stop(
    streets, flags, cli, tmp_path, monkeypatch
):
    seeds = ["--seeds", 0, 7, 2]
    with monkeypatch.context() as patch:
        signal_at(patch, Trainer, "step", 7)  # in the second run
        assert "-n x --resume auto" in cli(*flags, *seeds, code=75)
    assert sorted(path.name for path in tmp_path.glob("logs/*")) == ["x-seed0", "x-seed7"]
    assert "holds a run already" in cli(*flags, *seeds, code=2)
    text = cli(*flags, *seeds, "--resume", "auto")
    assert "rangeseg compare logs/x-seed0 logs/x-seed7 logs/x-seed2" in text
    for seed in (7, 2):
        alone = train(
            "res", streets, name=f"{seed}", overrides=[*TINY, f"train.seed={seed}"]
        ).folder
        among = tmp_path / f"logs/x-seed{seed}"
        assert same_weights(alone, among) and history(alone) == history(among)
    assert not same_weights(tmp_path / "logs/x-seed0", among)


def test_what_cannot_work_is_refused_before_the_first_run(flags, cli, tmp_path):
    (tmp_path / "logs/x-seed5").mkdir(parents=True)
    (tmp_path / "logs/x-seed5/notes.txt").write_text("mine")
    for more, message in (
        (["--seeds", 0, 5], "x-seed5 exists and is not empty"),
        (["--seeds", 1, 1], "twice"),
        (["--seeds", "0,1"], "spaces between numbers"),
        (["train.seed=3", "--seeds", 0], "Give one"),
        (["--seeds", 0, "--resume", "logs/x-seed0"], "--resume auto"),
    ):
        assert message in cli(*flags, *more, code=2)
    assert "--demo" in cli("train", "--demo", "--seeds", 0, code=2)
    assert [path.name for path in tmp_path.glob("logs/*")] == ["x-seed5"]


def test_two_ranks_go_through_the_seeds_with_a_users_loss(streets, tmp_path):
    (tmp_path / "term.py").write_text("def squares(logits, _): return logits.square().mean()")
    flags = ["-c", "res", "-d", streets, "--devices", 2, "--device", "cpu", "--seeds", 0, 1]
    line = command(*flags, "--loss", "term.py:squares", "--set", *TINY, "loss.terms={squares: 2}")
    subprocess.run(line, cwd=tmp_path, check=True, timeout=240)
    first, second = sorted(tmp_path.glob("logs/*"))
    assert second.name == first.name.replace("-seed0", "-seed1")
    (row,) = history(second)
    assert row["train_loss"] == pytest.approx(2 * row["train_loss_squares"])
    assert row["valid_loss"] == pytest.approx(2 * row["valid_loss_squares"])
