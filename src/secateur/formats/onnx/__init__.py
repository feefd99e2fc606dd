"""Reading ONNX files into the ATen graph that capture gives."""
