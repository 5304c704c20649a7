import os
import shutil

# Tiny networks gain nothing from threads, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from hypothesis import settings

from rangeseg import train
from rangeseg.cli import main
from rangeseg.dataset.simulate.streets import write_streets
from tests.helpers import SHARED, TINY

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real scans and expected values in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def streets(tmp_path_factory):
    """The data file of 10 + 7 small simulated scans. Tests that damage them use `own_streets`."""
    return write_streets(tmp_path_factory.mktemp("streets"), 10, 7, columns=128)


@pytest.fixture
def own_streets(streets, tmp_path):
    return shutil.copytree(streets.parent, tmp_path / "streets") / "data.yaml"


@pytest.fixture(scope="session")
def trained(streets, tmp_path_factory):
    """A run folder with a small model that has learnt something."""
    settings = [*TINY, "train.max_epochs=12", "train.report_epoch=12", "train.optimizer=adamw"]
    settings += ["train.channels=8", "train.scheduler=one_cycle", "train.one_cycle.max_lr=0.02"]
    return train("res", streets, logs=tmp_path_factory.mktemp("trained"), overrides=settings).folder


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
