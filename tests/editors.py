"""Labelling tools, or the files that they save."""

import os
import shutil
import subprocess

import numpy as np
import pytest


def needs(program):
    return pytest.mark.skipif(
        not shutil.which(program), reason=f"needs {program}; run .ci/programs"
    )


def read_pcd(path):
    """By another library than rangeseg: the structured array, and its height."""
    import pypcd4

    cloud = pypcd4.PointCloud.from_path(path)
    return cloud.pc_data.copy(), cloud.metadata.height


def xyz_of(points):
    return np.column_stack([points[axis] for axis in "xyz"])


def save_as_hitachi(path, xyz, labels):
    """The Semantic Segmentation Editor keeps only the places, and writes them as text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    header = (
        "VERSION .7\nFIELDS x y z label object\nSIZE 4 4 4 4 4\nTYPE F F F I I\nCOUNT 1 1 1 1 1\n"
        f"WIDTH {len(xyz)}\nHEIGHT 1\nPOINTS {len(xyz)}\nVIEWPOINT 0 0 0 1 0 0 0\nDATA ascii"
    )
    rows = np.column_stack([xyz, labels, np.full(len(xyz), -1)])
    np.savetxt(path, rows, ["%.9g"] * 3 + ["%d"] * 2, header=header, comments="")
    return path


def cloudcompare(source, target, *steps):
    line = ["CloudCompare", "-SILENT", "-NO_TIMESTAMP", "-AUTO_SAVE", "OFF", "-C_EXPORT_FMT", "PLY"]
    line += ["-O", source, *steps, "-SAVE_CLOUDS", "FILE", target]
    headless = os.environ | {"QT_QPA_PLATFORM": "offscreen", "HOME": str(target.parent.parent)}
    subprocess.run(list(map(str, line)), env=headless, check=True, capture_output=True)
