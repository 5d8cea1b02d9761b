"""Statistics, scales, Q/DQ placement, FP16 conversion and sensitivity: arrays and ONNX graphs in and out."""

import os

# ONNX Runtime reports home unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class GraphError(ValueError):
    """The model, or the statistics given with it, cannot be processed as asked."""
