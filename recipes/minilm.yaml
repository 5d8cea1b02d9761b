# A real model from the Hugging Face Hub in INT8, on sentences that come with this repository.
version: 1
name: minilm
model: hf://Xenova/all-MiniLM-L6-v2
target: onnxruntime-cpu
data:
  calibration: {text: ../examples/sentences.txt, part: [0, 50%]}
  validation: {text: ../examples/sentences.txt, part: [50%, 1]}
passes:
  - export: {pooling: mean}
  - simplify
  - shapes:
      profiles:
        - input_ids: &tokens {min: [1, 2], opt: [8, 64], max: [32, 256]}
          attention_mask: *tokens
          token_type_ids: *tokens
  - calibrate
  - int8
  - build
  - inspect
  - parity
  - tune
  - benchmark
