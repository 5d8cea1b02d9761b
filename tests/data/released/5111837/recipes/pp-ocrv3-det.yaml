# PaddleOCR's text detector, with dynamic height and width, gated on its text masks.
#
#   optimize run recipes/pp-ocrv3-det.yaml --set model=/models/ch_PP-OCRv3_det --set pages=/data/pages
version: 1
name: pp-ocrv3-det
vars:
  model: ../data/paddle/ch_PP-OCRv3_det
  pages: ../data/paddle/images/pages
model: ${model}
target: onnxruntime-cpu
data:
  calibration: &pages
    images: ${pages}
    max_side: 960
    multiple_of: 32
    color: bgr
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
    batch_size: 1
    part: [0, 50%]
  validation:
    <<: *pages
    part: [50%, 1]
passes:
  - simplify
  - shapes:
      profiles:
        - x: {min: [1, 3, 32, 32], opt: [1, 3, 640, 640], max: [2, 3, 960, 960]}
  - calibrate
  - fp16
  - build
  - inspect
  - parity:
      metrics:
        mask_iou: {min: 0.98}
  - benchmark
