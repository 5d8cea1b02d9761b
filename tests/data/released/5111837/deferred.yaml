model: model.onnx
data:
  calibration: {npz: calibration.npz}
  validation: {npz: validation.npz, label: label}
target: onnxruntime-cuda
passes:
  - fp16
  - build: {validate: deferred}
  - inspect
  - parity
