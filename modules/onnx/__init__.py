"""Exporting a model as an ONNX file, in fp32 or in int8, and labelling scans with such a file."""
