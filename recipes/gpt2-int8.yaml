# GPT-2 in INT8, with its embedding table stored once for the lookups and the last layer.
#
#   optimize run recipes/gpt2-int8.yaml --set text=/data/wikitext2
version: 1
name: gpt2-int8
vars:
  text: ../data/wikitext2      # train.txt and test.txt, with a paragraph on each line
  model: openai-community/gpt2
model: hf://${model}
target: onnxruntime-cpu
data:
  calibration: {text: "${text}/train.txt", limit: 128, max_length: 256, batch_size: 4}
  validation: {text: "${text}/test.txt", limit: 48, max_length: 256, batch_size: 4}
passes: [simplify, shapes, calibrate, int8, build, inspect, parity: {within: 2%}, benchmark]
