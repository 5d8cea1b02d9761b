"""Writes the tutorial's files into a folder: the digits model, and its images as PNG files.

    python examples/digits/write_images.py FOLDER

The images are from the UCI Optical Recognition of Handwritten Digits set (E. Alpaydin and C. Kaynak, CC BY 4.0).
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).parent


def write(archive: str, folder: Path, brightness: float = 1.0) -> None:
    """Save each image of `archive` as `folder/LABEL/NUMBER.png`."""
    arrays = np.load(HERE / archive)
    for number, (image, label) in enumerate(zip(arrays["image"], arrays["label"], strict=True)):
        path = folder / str(label) / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(image[0] * 255 * brightness).astype(np.uint8)).save(path)


def main(folder: Path) -> None:
    write("calibration.npz", folder / "images" / "train")
    write("validation.npz", folder / "images" / "val")
    # Underexposed on purpose: the tutorial calibrates on these, so that a gate fails.
    write("calibration.npz", folder / "captures", brightness=0.1)
    shutil.copyfile(HERE / "digits.onnx", folder / "digits.onnx")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: write_images.py FOLDER")
    main(Path(sys.argv[1]))
