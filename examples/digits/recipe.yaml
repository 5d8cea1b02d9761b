# `make demo`: a small CNN that reads pictures of digits, in INT8. It first runs `write_images.py out/demo`.
name: digits
vars:
  images: ../../out/demo/images
model: digits.onnx
data:
  calibration: {images: "${images}/train", mean: 0, std: 1}
  validation: {images: "${images}/val", mean: 0, std: 1}
passes:
  - simplify
  - shapes: {batch_size: 64}
  - calibrate
  - int8
  - build: {id: int8-engine}
  - inspect
  - parity: {within: 1%}
  - tune
  - benchmark
