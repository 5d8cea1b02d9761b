# Whisper, as the fastest engine whose word error rate stays within a point.
#
#   optimize run recipes/whisper-tiny.yaml --set clips=/data/speech
version: 1
name: whisper-tiny
vars:
  clips: ../data/speech        # with a metadata.csv of file_name and transcription
model: hf://openai/whisper-tiny
target: onnxruntime-cpu
data:
  calibration: {audio: "${clips}", part: [0, 25%], batch_size: 2}
  validation: {audio: "${clips}", part: [25%, 1], batch_size: 2}
goal: {within: 1%}
