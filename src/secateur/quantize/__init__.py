"""Static int8, as an ONNX file beside the float model."""
