model: model.onnx
data:
  calibration: {npz: calibration.npz}
  validation: {npz: validation.npz, label: label}
passes:
  - simplify
  - shapes
  - calibrate
  - int8
  - build: {id: int8-engine}
  - inspect
  - parity: {metrics: {top1: {max_drop: 5%}, cosine: {min: 0.99}}}
  - benchmark: {seconds: 0.1}
  - package
