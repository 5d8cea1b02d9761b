"""LiteRT, with our own converter from ONNX."""
