# ViT-B/16 on ImageNet, through the default pipeline. The preprocessing comes with the model.
#
#   optimize run recipes/vit.yaml --set images=/data/imagenet [--target onnxruntime-cuda]
#
# `images` is laid out as resnet50.yaml describes.
version: 1
name: vit
vars:
  images: ../data/imagenet
model: hf://google/vit-base-patch16-224
target: onnxruntime-cpu
data:
  calibration:
    images: ${images}/calibration
    classes: ${images}/classes.txt
  validation:
    images: ${images}/validation
    classes: ${images}/classes.txt
