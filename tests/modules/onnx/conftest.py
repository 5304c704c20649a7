import pytest

from rangeseg import train
from rangeseg.cli import main

pytest.importorskip("onnxscript")


@pytest.fixture(scope="session")
def small(streets, tmp_path_factory):
    """A run of `small` that unfolds its rows, and takes its columns in groups."""
    settings = [
        "network.channels=8",
        "train={max_epochs: 1, epoch_steps: 80, workers: 0, precision: fp32}",
        "network.column_stride=2",
        "dataset.sensor={rows: unfold, img_prop: {width: 128, height: 64}}",
    ]
    logs = tmp_path_factory.mktemp("small")
    return train("small", streets, logs=logs, overrides=settings).folder


@pytest.fixture(scope="session")
def exported(small):
    """Its point form, with confidences."""
    file = small.with_name("small.onnx")
    assert main(["export", str(small), "-o", str(file)]) == 0
    return file


@pytest.fixture(scope="session")
def scan(streets):
    return streets.parent / "sequences/01/velodyne/000000.bin"
