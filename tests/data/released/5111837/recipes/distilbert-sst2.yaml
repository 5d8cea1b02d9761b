# DistilBERT on SST-2. The tokenizer comes with the model.
#
#   optimize run recipes/distilbert-sst2.yaml --set sst2=/data/sst2
#
# `sst2` holds GLUE's dev.tsv, and a sample of its training sentences as train_1000.tsv.
version: 1
name: distilbert-sst2
vars:
  sst2: ../data/sst2
model: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
target: onnxruntime-cpu
data:
  calibration:
    text: ${sst2}/train_1000.tsv
    column: sentence
    limit: 256
  validation:
    text: ${sst2}/dev.tsv
    column: sentence
    label: label
