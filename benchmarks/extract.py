"""`extract` on bags of 2 GB, beside rosbags' bare reading of the same bags.

Each bag repeats the clouds of a real one. Both sides are whole commands, and run in turns. The
bag is in the page cache for both, and `extract` writes into FOLDER. Linux only.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from benchmarks.checkouts import CHECKOUT
from benchmarks.runs import DATA
from rangeseg.common.text import table
from rangeseg.dataset.bags import Bag
from rangeseg.dataset.bags.clouds import POINT_CLOUD

BARE_READING = """
import sys
from pathlib import Path
from rosbags.highlevel import AnyReader
with AnyReader([Path(sys.argv[1])]) as reader:
    for connection, _, data in reader.messages():
        reader.deserialize(data, connection.msgtype)
"""


def write_bag(kind: str, folder: Path, sample: Path, size: float) -> Path:
    ros1, ros2 = get_typestore(Stores.ROS1_NOETIC), get_typestore(Stores.ROS2_HUMBLE)
    messages = [bytearray(data) for _, data in Bag(sample).frames()]
    writer: rosbag1.Writer | rosbag2.Writer
    if kind == "ROS 1":
        path, store = folder / "drive.bag", ros1
        writer = rosbag1.Writer(path)
    else:
        path, store = folder / "drive", ros2
        writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[kind])
        messages = [bytearray(ros2.ros1_to_cdr(bytes(data), POINT_CLOUD)) for data in messages]
    with writer:
        connection = writer.add_connection("/points", POINT_CLOUD, typestore=store)
        for second in range(1, int(size // len(messages[0])) + 2):
            data = messages[second % len(messages)]
            data[4:8] = second.to_bytes(4, "little")  # the header's time, in either encoding
            writer.write(connection, second * 10**9, bytes(data))
    return path


def timed(*arguments: object) -> tuple[float, float, float]:
    """The seconds, the CPU seconds and the peak memory in MB of a Python command."""
    os.sync()  # or it would wait for what the last one has written
    line = ["/usr/bin/time", "-f", "%e %U %S %M", sys.executable, *map(str, arguments)]
    done = subprocess.run(line, cwd=CHECKOUT, capture_output=True, text=True, check=True)
    wall, user, system, kilobytes = map(float, done.stderr.split()[-4:])
    return wall, user + system, kilobytes * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="needs room for twice the size")
    parser.add_argument("--sample", type=Path, default=DATA / "bags/ouster.mcap")
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--turns", type=int, default=3)
    flags = parser.parse_args()

    rows = []
    for kind in ("ROS 1", "MCAP", "SQLITE3"):
        with tempfile.TemporaryDirectory(dir=flags.folder.resolve()) as name:
            bag = write_bag(kind, Path(name), flags.sample, flags.gigabytes * 1e9)
            bare, extract = [], []
            for _ in range(flags.turns):
                bare.append(timed("-c", BARE_READING, bag))
                extract.append(timed("-m", "rangeseg", "extract", bag, "-o", f"{name}/out"))
                shutil.rmtree(f"{name}/out")
        (bare_wall, bare_cpu, _), (wall, cpu, memory) = np.median([bare, extract], 1)
        figures = (bare_wall, wall, wall / bare_wall, cpu / bare_cpu)
        rows.append((kind, *(f"{value:.2f}" for value in figures), f"{memory:.0f}"))
    print(table(("bag", "bare reading, s", "extract, s", "ratio", "in CPU time", "peak MB"), rows))


if __name__ == "__main__":
    main()
