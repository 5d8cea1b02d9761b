"""Trains the demo's model on scikit-learn's digits, and writes it with its data beside this file.

The images are from the UCI Optical Recognition of Handwritten Digits set (E. Alpaydin and C. Kaynak, CC BY 4.0).
It needs scikit-learn and the `torch` extra.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from calibration.graphs import graph
from optimizer.frameworks import ExportOptions, pytorch

HERE = Path(__file__).parent


def unit(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.conv1, self.conv2, self.conv3 = unit(1, 32), unit(32, 32), unit(32, 32), unit(32, 64)
        self.classifier = nn.Linear(64, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.stem(image).relu()
        x = (x + self.conv2(self.conv1(x).relu())).relu()
        x = self.conv3(nn.functional.max_pool2d(x, 2)).relu()
        return self.classifier(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    x, y = torch.from_numpy(images[:1200]), torch.from_numpy(labels[:1200])
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)
    for _ in range(15):
        for rows in torch.randperm(len(x)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
        schedule.step()
    exported = pytorch.convert(net, {"image": x[:2]}, {"image": {0: "batch"}}, ExportOptions(outputs=("logits",)))
    graph.save(exported.model, HERE / "digits.onnx", single_file=True)
    np.savez_compressed(HERE / "calibration.npz", image=images[:256], label=labels[:256])
    np.savez_compressed(HERE / "validation.npz", image=images[1200:], label=labels[1200:])


if __name__ == "__main__":
    main()
