"""Reading, editing, running and measuring ONNX graphs."""
