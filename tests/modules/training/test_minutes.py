"""`--minutes`. The timings are given, so that no test depends on this machine's speed."""

import re
import subprocess
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rangeseg import UserError, evaluate, train
from rangeseg.config.arch import MAX_EPOCH_STEPS
from rangeseg.config.load import restore_config
from rangeseg.dataset.sampling.epoch_plan import EpochPlan
from rangeseg.modules.optim.schedule import learning_rate
from rangeseg.modules.training import rehearsal
from rangeseg.modules.training.budget import MIN_STEPS, Budget, Timings, fit_budget
from rangeseg.modules.training.step import TrainStep
from tests.helpers import TINY, command, history, kitti, same_weights, signal_at, stored

OPEN_ENDED = [setting for setting in TINY if "max_epochs" not in setting]


def train_keys(run):
    return restore_config(stored(run)["config"], "run").arch.train


@pytest.fixture
def rehearsals(monkeypatch):
    """The real rehearsal runs, briefly. Its result is replaced, by a slower one each time."""
    plain, done = rehearsal._rehearse, []

    def rehearse(start, request, job, run_seconds):
        done.append(plain(start, request, job, 0.1))
        return Timings(start=5, step={64: 1.1 * len(done)}, validated_scan=0.4, epoch_end=0.1)

    monkeypatch.setattr(rehearsal, "_rehearse", rehearse)
    return done


@given(
    minutes=st.floats(0.2, 40_000),
    step=st.floats(0.005, 20),
    scan=st.floats(0.005, 10),
    epoch_end=st.floats(0.01, 5),
    valid_scans=st.integers(1, 5000),
)
@example(minutes=1592, step=0.125, scan=7, epoch_end=1, valid_scans=228)
def test_the_parts_add_up_to_the_time(minutes, step, scan, epoch_end, valid_scans):
    timings = Timings(8, {512: step}, scan, epoch_end)
    try:
        budget = fit_budget(minutes, timings, kitti(), valid_scans)
    except UserError as error:
        assert 8 + MIN_STEPS * step + epoch_end + valid_scans * scan > 60 * minutes
        minutes = float(re.search(r"at least --minutes ([\d.]+)\.$", str(error))[1])
        budget = fit_budget(minutes, timings, kitti(), valid_scans)
    earlier = (budget.max_epochs - 1) * (
        epoch_end + (budget.validation_scans or valid_scans) * scan
    )
    last = epoch_end + valid_scans * scan
    steps = budget.max_epochs * budget.epoch_steps
    rounding = budget.max_epochs * step / 2  # an epoch has a whole number of steps
    total = 8 + steps * step + earlier + last
    assert total == pytest.approx(60 * minutes, abs=rounding + 1e-6)
    # An epoch cannot be longer than the limit, and each ends with at least four scans.
    unavoidable = 60 * minutes / step // MAX_EPOCH_STEPS * (epoch_end + 4 * scan)
    assert earlier + last <= max(0.1 * 60 * minutes, last + unavoidable) + 1e-6
    assert steps >= MIN_STEPS


def test_many_scans_are_validated_in_part_and_few_as_a_whole():
    timings = Timings(5, {512: 0.1}, 0.05, 0.5)
    assert fit_budget(10, timings, kitti(), 20) == Budget(20, 282, 0)
    assert fit_budget(10, timings, kitti(), 600) == Budget(5, 1070, 137)
    assert fit_budget(10, timings, kitti(), 4000) == Budget(1, 3945, 0)


def test_each_width_counts_with_its_own_speed():
    config = kitti("train.widths={1: 256, 51: 1024}")
    budget = fit_budget(100, Timings(0, {256: 0.1, 1024: 0.5}, 1e-6, 1e-6), config, 1)
    assert budget == Budget(20, 1000)
    assert budget.applied_to(config).arch.train.widths == {1: 256, 11: 1024}


@pytest.mark.parametrize("scheduler", ["cosine", "decay", "one_cycle"])
def test_every_scheduler_keeps_its_shape(scheduler):
    config = kitti(f"optimizer.schedule={scheduler}", "train.max_epochs=100")
    stretched = Budget(4, 5000).applied_to(config).arch.optimizer
    for share in (0.005, 0.1, 0.3, 0.49, 0.52, 0.8, 0.95):
        before = learning_rate(config.arch.optimizer, round(share * 100 * 1000), 1000, 100)
        after = learning_rate(stretched, round(share * 20_000), 5000, 4)
        assert after == pytest.approx(before, 0.02)


@pytest.mark.parametrize("scans", [3, 7, 50])
def test_epochs_of_fixed_length_give_every_scan_its_turn(scans):
    plan = EpochPlan(scans, kitti("train.epoch_steps=5", "train.batch_size=4").arch.train)
    steps = [step for epoch in range(scans) for step in plan.remaining(epoch, 0)]
    assert {len(step[0].scans) for step in steps} == {4}
    drawn = np.array([step[0].scans for step in steps]).reshape(20, scans)
    assert all(Counter(one_pass) == Counter(range(scans)) for one_pass in drawn)
    assert len({tuple(one_pass) for one_pass in drawn}) > 1


@pytest.mark.slow
def test_a_stopped_run_ends_as_its_config_does_unbroken(streets, tmp_path, rehearsals, monkeypatch):
    options = {"logs": tmp_path, "name": "timed", "overrides": OPEN_ENDED, "minutes": 1}
    with monkeypatch.context() as patch:
        signal_at(patch, TrainStep, "step", 30)
        stopped = train("res", streets, resume="auto", **options)
    run = stopped.folder
    assert not stopped.finished and stored(run)["state"]["step"] > 0
    assert train("res", streets, resume="auto", **options).finished
    [timings] = rehearsals
    assert min(timings.start, timings.step[64], timings.validated_scan, timings.epoch_end) > 0

    unbroken = train(run / "arch.yaml", run / "data.yaml", logs=tmp_path, name="unbroken").folder
    assert same_weights(run, unbroken) and history(run) == history(unbroken)
    assert [(row["step"], row["valid_scans"]) for row in history(run)] == [(23, 4), (46, 7)]
    log = (run / "log.txt").read_text()
    assert "length: 2 epochs of 23 steps, for --minutes 1" in log
    with pytest.raises(UserError, match="began with --minutes 1, and its length is fixed"):
        train(resume=run, minutes=2)
    with pytest.raises(UserError, match="began without --minutes"):
        train(resume=unbroken, minutes=1)


@pytest.mark.slow
def test_the_subset_chooses_the_best_and_the_last_score_is_of_all(streets, tmp_path):
    settings = [
        *TINY,
        "train.max_epochs=2",
        "train.validation_scans=1",
        "optimizer.cosine.max_lr=0.1",
    ]
    run = train("res", streets, logs=tmp_path, overrides=settings).folder
    first, last = history(run)
    assert last["valid_iou"] == pytest.approx(evaluate(run / "last.pt")["miou"])
    on_one = train(
        run / "arch.yaml", streets, logs=tmp_path, name="longer", overrides=["train.max_epochs=3"]
    )
    scores = [row["valid_iou"] for row in on_one.history[:2]]
    assert scores[0] == first["valid_iou"] and scores[1] != last["valid_iou"]
    assert stored(run)["state"]["best_valid"] == max(scores)


def test_seeds_share_one_timing(cli, streets, tmp_path, rehearsals):
    flags = ["-c", "res", "-d", streets, "-n", "run", "--minutes", 0.6, "--set", *OPEN_ENDED]
    cli("train", "--seeds", 0, *flags)
    cli("train", "--seeds", 1, 0, "--resume", "auto", *flags)
    for keys in (train_keys(tmp_path / f"logs/run-seed{seed}") for seed in (0, 1)):
        assert (keys.max_epochs, keys.epoch_steps, keys.validation_scans) == (1, 26, 0)
    assert len(rehearsals) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--minutes", 0], "above 0"),
        (["--minutes", "nan"], "above 0"),
        (["--minutes", 1e9], "up to 43,200"),
        (["--minutes", "3m"], "invalid float"),
        (["--minutes", 3, "--set", "train.max_epochs=2"], "chooses train.max_epochs itself"),
        (["--minutes", 0.2], "too short here: the start takes 5 s.* at least --minutes 0.3"),
    ],
)
def test_refusals_write_nothing(cli, streets, tmp_path, rehearsals, flags, message):
    text = cli("train", "-c", "res", "-d", streets, *flags, "--set", *OPEN_ENDED, code=2)
    assert re.search(message, text) and not (tmp_path / "logs").exists()


@pytest.mark.slow
def test_two_ranks_rehearse_together_and_refuse_once(streets, tmp_path):
    flags = ["-c", "res", "-d", streets, "-l", tmp_path / "logs", "--device", "cpu", "--devices", 2]
    settings = [*OPEN_ENDED, "train.widths={1: 32, 50: 64}"]
    ended = subprocess.run(
        command(*flags, "--minutes", 0.001, "--set", *settings), capture_output=True, text=True
    )
    assert ended.returncode == 2 and ended.stderr.count("too short here") == 1
