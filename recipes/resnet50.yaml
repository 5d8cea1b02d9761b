# ResNet-50 on ImageNet: INT8 on onnxruntime-cpu and openvino, FP16 on onnxruntime-cuda, and both on TensorRT.
#
#   optimize run recipes/resnet50.yaml --set images=/data/imagenet [--target tensorrt]
#
# `images` holds calibration/ and validation/, each with a folder for each WordNet id, and classes.txt, which lists
# the 1,000 ids in order.
version: 1
name: resnet50
vars:
  images: ../data/imagenet
  model: timm://resnet50.a1_in1k
  batch: 8
model: ${model}
target: onnxruntime-cpu
data:
  calibration: &preprocessing
    images: ${images}/calibration
    classes: ${images}/classes.txt
    resize: 256
    crop: 224
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
  validation:
    <<: *preprocessing
    images: ${images}/validation
passes:
  - export
  - simplify
  - shapes:
      profiles:
        - x: {min: [1, 3, 224, 224], opt: ["${batch}", 3, 224, 224], max: [32, 3, 224, 224]}
  - calibrate: {id: stats}

  - int8: {target: [onnxruntime-cpu, openvino, tensorrt]}
  - build: {id: int8-engine}
  - inspect: {min_share: {int8: 0.95}}
  - parity:
      metrics:
        top1: {max_drop: 0.01}
        agreement: {min: 0.95}
  - tune
  - benchmark: {min_speedup: 1.5, batch_sizes: [1, 32]}

  - fp16: {needs: stats, target: [onnxruntime-cuda, tensorrt, tensorrt-rtx]}
  - build: {id: fp16-engine}
  - inspect
  - parity
  - tune
  - benchmark: {batch_sizes: [1, 32]}
