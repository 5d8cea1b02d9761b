# A loader and a pass of your own. First: pip install examples/custom-pass
name: custom
model: ../digits/digits.onnx
data:
  validation:
    loader: loader.py:load_data
    args: {path: ../digits/validation.npz}
    label: label
passes:
  - build
  - size: {max_kb: 1000}
