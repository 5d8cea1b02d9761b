# A task of your own. First: pip install examples/custom-task
name: shortlist
model: ../digits/digits.onnx
task: {name: shortlist, mass: 99%}
data:
  calibration: {npz: ../digits/calibration.npz}
  validation: {npz: ../digits/validation.npz, label: label}
passes: [calibrate, int8, build]
