"""python label_scan.py MODEL.onnx SCAN OUT.label: needs only numpy and onnxruntime.

SCAN is a .bin file, or a binary .pcd file such as `rangeseg extract` writes.
"""

from __future__ import annotations

import sys

import numpy as np

from rangeseg_ros.model import open_model
from rangeseg_ros.model_input import calibrated, model_input


def read_bin(path: str, sensor: dict) -> dict[str, np.ndarray]:
    usual = ["x", "y", "z", "intensity", *(["ring"] if path.endswith(".pcd.bin") else [])]
    names = [name.lower() for name in sensor["columns"]] or usual
    values = np.fromfile(path, sensor.get("value_type", "float32")).reshape(-1, len(names))
    return {name: values[:, column] for column, name in enumerate(names)}


def read_pcd(path: str) -> dict[str, np.ndarray]:
    """Return the fields (N,) of a binary PCD file by their names."""
    header: dict[str, list[str]] = {}
    with open(path, "rb") as file:
        for line in file:
            key, *words = line.decode().lower().split() or [""]
            header[key] = words
            if key == "data":
                break
        content = file.read()
    if header.get("data") != ["binary"]:
        raise ValueError("only binary PCD is read")
    names = header["fields"]
    counts = header.get("count", ["1"] * len(names))
    kinds = [f"({counts[i]},)<{header['type'][i]}{header['size'][i]}" for i in range(len(names))]
    height, width = int(header["height"][0]), int(header["width"][0])
    points = np.frombuffer(content, ",".join(kinds), height * width)
    rows, columns = np.indices((height, width)).reshape(2, -1)
    fields = {name: points[f"f{i}"][:, 0] for i, name in enumerate(names)}
    return {"grid_row": rows, "grid_column": columns, **fields}


model, scan, output = sys.argv[1:]
try:
    session, about = open_model(model)
    if not scan.lower().endswith((".bin", ".pcd")):
        raise ValueError("only .bin and .pcd files are read")
    fields = read_pcd(scan) if scan.lower().endswith(".pcd") else read_bin(scan, about["sensor"])
    points = model_input(fields, about, calibrated(fields, about["sensor"]))
except (KeyError, ValueError) as error:
    print(f"error: {scan} cannot be labelled: {error}", file=sys.stderr)  # noqa: T201
    sys.exit(2)
labels = session.run(["labels"], {"points": points})[0]
with open(output, "xb") as file:  # true labels may have this name
    labels.astype("<u4").tofile(file)
