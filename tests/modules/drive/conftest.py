import shutil

import pytest

from rangeseg.dataset.simulate.drive import drive_scans, write_drive
from tests.modules.drive.drives import FRAMES, STEP


@pytest.fixture(scope="session")
def drive(tmp_path_factory):
    """A simulated drive as KITTI's sequence 00. Tests that change it use `own_drive`."""
    root = tmp_path_factory.mktemp("drive")
    return write_drive(root / "sequences/00", drive_scans(3, FRAMES, step=STEP, columns=256))


@pytest.fixture
def own_drive(drive, tmp_path):
    return shutil.copytree(drive, tmp_path / "own")


@pytest.fixture
def no_saved_poses(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
