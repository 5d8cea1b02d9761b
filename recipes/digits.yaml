# A small trained CNN through an INT8 and an FP16 branch. It needs no GPU and no download.
version: 1
name: digits
vars:
  example: ../examples/digits
  method: mse
model: ${example}/digits.onnx
target: onnxruntime-cpu
data:
  calibration:
    npz: ${example}/calibration.npz
  validation:
    npz: ${example}/validation.npz
    label: label
passes:
  - export
  - simplify
  - shapes:
      profiles:
        - image: {min: [1, 1, 8, 8], opt: [32, 1, 8, 8], max: [64, 1, 8, 8]}
  - calibrate: {id: stats}

  - int8:
      method: ${method}
      target: [onnxruntime-cpu, tensorrt]
  - build: {id: int8-engine}
  - inspect: {min_share: {int8: 0.9}}
  - parity:
      metrics:
        top1: {max_drop: 1%}
        agreement: {min: 0.99}
  - benchmark

  - fp16: {needs: stats}
  - build: {id: fp16-engine}
  - inspect
  - parity
  - benchmark
