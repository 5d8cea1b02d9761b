#!/usr/bin/env bash
# Runs the tests that need an NVIDIA GPU, for each target named or else for all three.
# Each target gets a process of its own, since Polygraphy serves one TensorRT a process.
cd "$(dirname "$0")/.." || exit
status=0
for target in ${*:-onnxruntime-cuda tensorrt tensorrt-rtx}; do
  OPTIMIZE_GPU_TARGET=$target python -X faulthandler -m pytest -q -m gpu -p no:cacheprovider tests/optimizer/backends/test_gpu*.py || status=1
done
exit $status
