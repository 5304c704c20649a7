"""From a checkpoint to an ONNX file, in fp32 or in int8."""
