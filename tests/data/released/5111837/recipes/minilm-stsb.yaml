# MiniLM sentence embeddings on the STS Benchmark. The tokenizer and the mean pooling come with the model.
#
#   optimize run recipes/minilm-stsb.yaml --set stsb=/data/stsb
#
# `stsb` holds GLUE's dev.tsv. A tenth of its pairs calibrates, and the others validate.
version: 1
name: minilm-stsb
vars:
  stsb: ../data/stsb
model: hf://sentence-transformers/all-MiniLM-L6-v2
target: onnxruntime-cpu
data:
  calibration: &pairs
    text: ${stsb}/dev.tsv
    column: [sentence1, sentence2]
    pairs: separate
    part: [0, 10%]
  validation:
    <<: *pairs
    label: score
    part: [10%, 1]
passes:
  - simplify
  - shapes
  - calibrate
  - int8
  - build
  - inspect
  - parity:
      confidence: 0.95
      metrics:
        spearman: {max_drop: 0.005}
        cosine: {min: 0.99}
  - benchmark
