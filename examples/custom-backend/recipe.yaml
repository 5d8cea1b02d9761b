# A backend of your own. First: pip install examples/custom-backend
name: evaluator
model: ../digits/digits.onnx
target: evaluator
vars: {decimals: 5}
data:
  validation: {npz: ../digits/validation.npz, label: label, limit: 16}
passes:
  - build: {decimals: "${decimals}"}
  - parity: {metrics: {max_abs_error: {max: 0.001}}}
