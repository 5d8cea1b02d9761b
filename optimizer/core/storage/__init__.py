"""Files here and at URLs: digests, atomic writes, downloads, and the files that make up an ONNX model."""
