import importlib
import json
import os
import shutil
import sys

# Tiny networks gain nothing from threads, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that open onnxruntime themselves

import pytest
from hypothesis import settings

from rangeseg import train
from rangeseg.cli import main
from rangeseg.common.cpu import tune_collector
from rangeseg.dataset.simulate.streets import write_streets
from tests.helpers import CHECKOUT, SHARED, TINY

NO_SHARED = "needs the real scans and expected values in ../shared"
# A test that takes one of these runs a command or needs a trained model, and so is marked slow.
SLOW_FIXTURES = {"cli", "trained", "trained_res", "small"}

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")
tune_collector()


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail a test that skips for any reason but the GPUs or an absent ../shared",
    )


def pytest_collection_modifyitems(items):
    # The longest tests would else come last, and leave all workers but one idle.
    items.sort(key=lambda item: item.path.name != "test_tutorial.py")
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def _fail_unexpected_skip(config, report):
    if not (report.skipped and config.getoption("--strict-skips")):
        return report
    reason = report.longrepr[2]
    if "GPU" not in reason and NO_SHARED not in reason:
        report.outcome, report.longrepr = "failed", f"unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_unexpected_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_unexpected_skip(collector.config, (yield))


@pytest.fixture(scope="session", autouse=True)
def _ledger_of_the_session(tmp_path_factory):
    """No test reads or writes the ledger or the cache of the user who runs it."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(NO_SHARED)
    return SHARED


@pytest.fixture
def values(shared):
    """What CENet and the official evaluator compute."""
    return json.loads((shared / "expected/values.json").read_text())


@pytest.fixture(scope="session")
def streets(tmp_path_factory):
    """The data file of 10 + 7 small simulated scans. Tests that damage them use `own_streets`."""
    return write_streets(tmp_path_factory.mktemp("streets"), 10, 7, columns=128)


@pytest.fixture
def own_streets(streets, tmp_path):
    return shutil.copytree(streets.parent, tmp_path / "streets") / "data.yaml"


@pytest.fixture(scope="session")
def trained(streets, tmp_path_factory):
    """A run of `small`, at half its width and on a tiny image, that has learnt something."""
    settings = [*TINY, "network.channels=8", "train.epoch_steps=60", "train.crop=1"]
    logs = tmp_path_factory.mktemp("trained")
    return train("small", streets, logs=logs, overrides=settings).folder


@pytest.fixture(scope="session")
def trained_res(streets, tmp_path_factory):
    """The same for CENet's network, features and kNN vote."""
    settings = [*TINY, "network.channels=8", "train.epoch_steps=60"]
    settings += ["optimizer={name: adamw, schedule: one_cycle, one_cycle: {max_lr: 0.02}}"]
    logs = tmp_path_factory.mktemp("trained_res")
    return train("res", streets, logs=logs, overrides=settings).folder


@pytest.fixture
def robot_module(monkeypatch):
    """Imports a module of the ROS 2 package by its name, and leaves no bytecode in the examples."""
    monkeypatch.syspath_prepend(CHECKOUT / "examples/robot")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return lambda name: importlib.import_module(f"rangeseg_ros.{name}")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, checks its exit code, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capsys.readouterr()
        found = main([str(argument) for argument in arguments])
        text = "".join(capsys.readouterr())
        assert found == code, text
        return text

    return run
