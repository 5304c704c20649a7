import pytest

from rangeseg.dataset.simulate.drive import drive_scans, write_drive


@pytest.fixture(scope="session")
def street(tmp_path_factory):
    """Twelve simulated frames with their true labels and poses. No test changes them."""
    folder = tmp_path_factory.mktemp("clicked") / "street"
    return write_drive(folder, drive_scans(0, 12, step=4, columns=256))
