"""Reading a table of poses, by the columns that the user states, by its header or by its shape."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from rangeseg.common.errors import UserError, reading
from rangeseg.common.text import decoded, listed, warn
from rangeseg.dataset.formats.text import read_numbers
from rangeseg.dataset.poses.trajectory import Trajectory, as_matrices

MAX_FILE_BYTES = 200 * 10**6
# Rounding to three decimals leaves a rotation nearer than this to a true one.
RIGID_TOLERANCE = 0.01
POSITION, QUATERNION, ANGLES = ["x", "y", "z"], ["qx", "qy", "qz", "qw"], ["roll", "pitch", "yaw"]
KNOWN = {"time", "nsec", "frame", "matrix", *POSITION, *QUATERNION, *ANGLES}
# The columns of a table without a header, by their number. A matrix is 3 x 4 or 4 x 4, by rows.
SHAPES = {
    7: "x y z qx qy qz qw",
    8: "time x y z qx qy qz qw",
    9: "time nsec x y z qx qy qz qw",
    **dict.fromkeys((12, 16), "matrix"),
    **dict.fromkeys((13, 17), "time matrix"),
}
AXIS = re.compile(r"(?:(q|quat\w*|q_\w+|ori\w*|rot\w*)|[tp]?|p_\w+|pos\w*|trans\w*)[._]?([wxyz])")
ON_COLUMNS = "State its columns, as in --poses FILE:time,x,y,z,qw,qx,qy,qz, with _ for any other."


def column_name(title: str) -> str:
    """Return our name for a column of poses that another program calls `title`."""
    name = re.sub(r"^((field|pose|transform|header)\.)*", "", title)
    if axis := AXIS.fullmatch(name):
        return "q" * bool(axis[1] or axis[2] == "w") + axis[2]
    if re.search(r"(^|[._])n(ano)?sec(ond)?s?$", name) and not name.startswith("time"):
        return "nsec"
    return "time" if re.search(r"time|stamp|^(ts?|sec(ond)?s?)(_|$)", name) else name


def _has_a_pose(names: Sequence[str]) -> bool:
    has = set(names).issuperset
    return "matrix" in names or (has(POSITION) and (has(QUATERNION) or has(ANGLES)))


def read_table(path: Path, stated: str = "") -> tuple[Trajectory, str]:
    """Return a file's poses, and the names of the columns as which it was read."""
    with reading(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} has over 200 MB, which is too much for poses. Thin it out.")
        names, lines, values = read_numbers(path, column_name)
    width = values.shape[1]
    if stated:
        names = [column_name(name.strip()) for name in stated.lower().split(",")]
    elif not (_has_a_pose(names) and len(names) == width):
        names = SHAPES.get(width, "").split()
    if not _has_a_pose(names) or len(names) + 11 * ("matrix" in names) > width:
        raise UserError(f"{path} has {width} numbers on a line, which make no pose. {ON_COLUMNS}")
    others = [name for name in names if name not in (*POSITION, *QUATERNION, *ANGLES, "matrix")]
    column = {name: values[:, index] for index, name in enumerate(names)}
    times = column.get("time", column.get("frame", column[others[0]] if len(others) == 1 else None))
    if times is not None and "nsec" in column:
        times = times + column["nsec"] / 1e9

    if "matrix" in names:
        matrices = values[:, names.index("matrix") :]
        rows = _from_matrices(matrices if matrices.shape[1] == 16 else matrices[:, :12])
    else:
        rows = np.column_stack([*(column[axis] for axis in POSITION), _quaternions(column)])
    is_missing = ~np.isfinite(rows[:, :3]).all(1) | ~np.nan_to_num(rows[:, 3:]).any(1)
    is_rigid = np.abs(np.linalg.norm(rows[:, 3:], axis=1) - 1) < RIGID_TOLERANCE
    if not (is_sound := is_rigid | (is_missing & is_rigid.any())).all():
        raise UserError(
            f"{path}, line {lines[is_sound.argmin()]}: that is no rigid motion, if it is read as "
            f"{' '.join(names)}. Correct it. {ON_COLUMNS}"
        )
    if is_missing.any():
        warn(
            f"{path} has no pose on line {listed([str(n) for n in np.compress(is_missing, lines)])}"
        )
    rows[is_missing] = np.nan
    return Trajectory(str(path), rows, times), " ".join(filter(KNOWN.__contains__, names))


def _quaternions(column: dict[str, np.ndarray]) -> np.ndarray:
    """Return the quaternions (n, 4) in a table's columns. Angles beyond a turn are in degrees."""
    if column.keys() >= set(QUATERNION):
        return np.column_stack([column[name] for name in QUATERNION])
    angles = np.column_stack([column[name] for name in ANGLES])
    turns = Rotation.from_euler("xyz", np.nan_to_num(angles), np.nanmax(np.abs(angles)) > 6.3)
    return turns.as_quat() + 0 * angles[:, :1]  # which keeps NaN


def _from_matrices(values: np.ndarray) -> np.ndarray:
    """Turn matrices (n, 12 or 16) into rows (n, 7). Only a rigid one gets a unit quaternion."""
    is_there = np.isfinite(values).all(1) & values.any(1)
    matrices = np.where(is_there[:, None], values, 0).clip(-1e15, 1e15).reshape(len(values), -1, 4)
    turns = matrices[:, :3, :3]
    error = np.abs(turns @ turns.transpose(0, 2, 1) - np.eye(3)).max((1, 2))
    error += np.abs(matrices[:, 3:] - [0, 0, 0, 1]).sum((1, 2))
    is_rigid = (error < RIGID_TOLERANCE) & (np.linalg.det(turns) > 0)
    quaternions = Rotation.from_matrix(
        np.where(is_rigid[:, None, None], turns, np.eye(3))
    ).as_quat()
    return np.c_[matrices[:, :3, 3], quaternions * np.where(is_rigid, 1, 2 * is_there)[:, None]]


def read_mount(path: Path) -> np.ndarray:
    """Return a calib.txt's `Tr` (4, 4), from the LiDAR to the frame that has the poses.

    It is the identity if there is none.
    """
    with reading(path):
        lines = decoded(path.read_bytes()).splitlines() if path.is_file() else []
        for number, line in enumerate(lines, 1):
            if match := re.match(r"\s*Tr(_velo_to_cam)?\b[\s:=,;]*(.*)", line, re.I):
                values = np.array([re.split(r"[\s,;]+", match[2].strip(" \t,;"))], float)
                row = _from_matrices(values) if values.size in (12, 16) else np.zeros((1, 7))
                if not np.isclose(np.linalg.norm(row[0, 3:]), 1):
                    raise UserError(f"{path}, line {number}: Tr needs a rigid 3 x 4 matrix.")
                return as_matrices(row)[0]
    return np.eye(4)
