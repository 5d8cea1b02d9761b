# T5, as an encoder that runs once for a text and a decoder with a cache.
#
#   optimize run recipes/t5-small.yaml
version: 1
name: t5-small
model: hf://google-t5/t5-small
target: onnxruntime-cpu
data:
  calibration: {text: ../examples/sentences.txt, part: [0, 50%]}
  validation: {text: ../examples/sentences.txt, part: [50%, 1]}
goal: {within: 2%}
