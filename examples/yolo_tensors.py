"""YOLO's tensors, scored as each tool would score them."""

import torch

from lightning_detmap import from_yolo, mean_ap

names = {0: "person", 1: "bicycle"}  # `names` from a data.yaml; a list works too
# Per image after NMS: x1, y1, x2, y2 in pixels, score, class.
detections = [
    torch.tensor([[100, 90, 300, 400, 0.9, 0], [400, 50, 500, 150, 0.4, 1]]),
    torch.tensor([[200, 200, 440, 350, 0.8, 1]]),
]
# For the batch: image, class, then cx, cy, w, h from 0 to 1.
targets = torch.tensor(
    [[0, 0, 0.31, 0.52, 0.31, 0.62], [1, 1, 0.5, 0.58, 0.38, 0.33], [1, 0, 0.1, 0.2, 0.1, 0.3]]
)

# In a LightningModule, return this pair from `validation_step`.
preds, target = from_yolo(detections, targets, image_size=(480, 640))
for protocol in ("coco", "yolov5", "ultralytics"):
    print(f"\n{protocol}\n{mean_ap(preds, target, protocol=protocol, class_names=names)}")
