"""Exporting a model as an ONNX file, in fp32 or in int8, and labelling scans with such a file."""

from rangeseg.common.errors import require

# The package onnx is optional, so other folders import this one only once they meet an ONNX file.
require("onnx", "onnx")
