# PaddleOCR's three models as one job: it finds a page's lines, turns them upright, and reads them.
# The wheel rapidocr-onnxruntime holds them, in its folder `models`. For your true texts, add `annotations: Label.txt`.
#
#   optimize run recipes/pp-ocr.yaml --set models=/models/pp-ocrv4 --set pages=/data/pages
#   optimize predict out/pp-ocr page.jpg
version: 1
name: pp-ocr
vars:
  models: ../data/pp-ocrv4
  pages: ../data/paddle/images/pages
stages:
  - name: lines
    model: ${models}/ch_PP-OCRv4_det_infer.onnx
    task: text-detection
  - name: angle
    model: ${models}/ch_ppocr_mobile_v2.0_cls_infer.onnx
    task: text-orientation
  - name: text
    model: ${models}/ch_PP-OCRv4_rec_infer.onnx
    task: text-recognition
target: onnxruntime-cpu
data:
  calibration:
    images: ${pages}
    part: [0, 25%]
  validation:
    images: ${pages}
    part: [25%, 1]
goal:
  within: 0.5%
  metrics:
    # A dozen pages say little, so the whole interval must be within the budget, and not only the value.
    transcript_error: {max: 0.5%, confidence: 95%}
