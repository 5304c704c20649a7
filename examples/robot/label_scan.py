"""python label_scan.py MODEL.onnx SCAN.bin OUT.label: needs only numpy and onnxruntime."""

import json
import os
import sys

import numpy as np
from kitti_rows import kitti_rows

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

model, scan, output = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}

sensor = about["sensor"]
usual = ["x", "y", "z", "intensity", *(["ring"] if scan.endswith(".pcd.bin") else [])]
names = [name.lower() for name in sensor["columns"]] or usual
values = np.fromfile(scan, sensor["value_type"]).reshape(-1, len(names))
fields = dict(zip(names, values.T, strict=True))
if "image row" in about["columns"]:
    fields["image row"] = kitti_rows(fields, sensor)

# Each column of the input has a list of the fields that may hold it. One with none is not read.
chosen = [next(name for name in own or ["x"] if name in fields) for own in about["fields"]]
points = np.column_stack([fields[name] for name in chosen]).astype(np.float32)
labels = session.run(["labels"], {"points": points})[0]
with open(output, "xb") as file:  # true labels may have this name
    labels.astype("<u4").tofile(file)
