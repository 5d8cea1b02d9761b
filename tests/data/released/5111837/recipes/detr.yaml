# The DETR detector, gated on its boxes without labels. With COCO `annotations`, add `map: {max_drop: 0.01}`.
#
#   optimize run recipes/detr.yaml --set images=/data/photos
#
# `images` holds calibration/ and validation/.
version: 1
name: detr
vars:
  images: ../data/imagenet
model: hf://facebook/detr-resnet-50
target: onnxruntime-cpu
data:
  calibration: &photos
    images: ${images}/calibration
    resize: [480, 480]
    batch_size: 2
    limit: 64
  validation:
    <<: *photos
    images: ${images}/validation
    limit: 200
passes:
  - export:
      inputs:
        pixel_values: {shape: [batch, 3, 480, 480]}
  - simplify
  - shapes
  - calibrate
  - int8
  - build
  - inspect
  - parity:
      metrics:
        box_agreement: {min: 0.9, score: 0.7}
  - benchmark
