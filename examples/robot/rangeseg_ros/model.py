"""Opening an exported model, and making sure that this machine computes what the exporter's did."""

from __future__ import annotations

import json
import os
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

# Processors round differently, in int8 most. Arithmetic in 16 bits gives far fewer of the labels.
MIN_AGREEMENT = 0.95


def open_model(path: str, threads: int = 0) -> tuple[onnxruntime.InferenceSession, dict]:
    """Return the model's session and its metadata, or raise a `ValueError` that says what to do."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        stored = session.get_modelmeta().custom_metadata_map
        about = {key: json.loads(text) for key, text in stored.items()}
    except Exception as error:  # onnxruntime's errors have no other common class
        raise ValueError(f"{path} is no file of `rangeseg export`: {error}") from error
    if about.get("form") != "points":
        raise ValueError(f"{path} is not the point form. Export the model without --image.")
    sample_path = Path(path).with_suffix(".sample.npz")
    if sample_path.exists():
        with np.load(sample_path) as sample:
            labels = session.run(["labels"], {"points": sample["points"]})[0]
            agreement = np.mean(labels == sample["labels"])
        if agreement < MIN_AGREEMENT:
            raise ValueError(
                f"{path} gives only {agreement:.0%} of the labels in {sample_path}. Both must be "
                "of one export, and the runtime must compute in 32-bit floats."
            )
    return session, about
