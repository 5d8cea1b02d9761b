# A small Llama in 4 bits. Its engine's folder also opens in onnxruntime-genai.
#
#   optimize run recipes/smollm2-int4.yaml --set text=/data/wikitext2
version: 1
name: smollm2-int4
vars:
  text: ../data/wikitext2      # train.txt and test.txt, with a paragraph on each line
model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
target: onnxruntime-cpu
data:
  calibration: {text: "${text}/train.txt", limit: 256, max_length: 256, batch_size: 4}
  validation: {text: "${text}/test.txt", limit: 48, max_length: 256, batch_size: 4}
passes:
  - simplify
  - shapes
  - calibrate
  - int4
  - build
  - inspect: {min_share: {int4: 0.6}}
  - parity: {within: 15%}
  - benchmark
