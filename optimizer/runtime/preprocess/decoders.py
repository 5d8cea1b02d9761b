"""The faster ways to read images, which of them suit an engine, and what each needs."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from optimizer.runtime import Signature
from optimizer.runtime.job import ImageDecoder, JobSettings
from optimizer.runtime.packages import Package
from optimizer.runtime.preprocess import Preprocessor
from optimizer.runtime.preprocess.images import ImagePreprocessor, image_input

_OPENCV_BUILDS = ("opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless")
PACKAGES: Mapping[ImageDecoder, tuple[Package, ...]] = {
    "pillow": (),
    "opencv": (Package("opencv-python-headless", _OPENCV_BUILDS),),
    "nvjpeg": (Package("nvidia-nvjpeg"), Package("nvidia-cuda-nvrtc")),
}


def unavailable(decoder: ImageDecoder) -> str | None:
    """Return why the decoder cannot be used here and the way out, if it cannot."""
    if missing := [package.name for package in PACKAGES[decoder] if package.version() is None]:
        return f"{decoder} is missing. Run: pip install {' '.join(missing)}"
    try:
        if decoder == "opencv":
            import cv2  # noqa: F401
        elif decoder == "nvjpeg":
            from optimizer.runtime.engines import nvjpeg

            nvjpeg.load_library()
    except (ImportError, OSError, RuntimeError) as error:
        return f"{decoder} does not load ({error}). Install {PACKAGES[decoder][0].name} again"
    return None


def suitable(preprocessor: Preprocessor, inputs: Signature, *, gpu: bool) -> list[ImageDecoder]:
    """Return the decoders besides Pillow that can do this preprocessing."""
    if not isinstance(preprocessor, ImagePreprocessor) or (tensor := image_input(inputs)) is None:
        return []
    unusual = preprocessor.precrop or preprocessor.pad_strips or preprocessor.thumbnail or preprocessor.pixel_range
    if unusual or "nearest" in preprocessor.interpolation or preprocessor.channels(tensor) != 3:
        return []
    sizes = {preprocessor.frame_of(*preprocessor.target_size(*own, tensor))[0] for own in ((37, 1009), (997, 61))}
    one_size = len(sizes) == 1 and preprocessor.input_size(tensor) in sizes and not preprocessor.pads
    whole_on_gpu = gpu and one_size and len(inputs) == 1 and tensor.dtype in ("uint8", "float16", "float32")
    return ["opencv", "nvjpeg"] if whole_on_gpu else ["opencv"]


def with_decoder(preprocessor: Preprocessor, job: JobSettings, inputs: Signature, device: int | None) -> Preprocessor:
    """Return the preprocessor that reads images with the job's decoder, which must be installed and suitable."""
    settings: dict[str, Any] = {each.name: getattr(preprocessor, each.name) for each in fields(preprocessor)}
    if job.decoder == "opencv":
        from optimizer.runtime.preprocess.opencv import OpenCvPreprocessor

        return OpenCvPreprocessor(**settings, max_shrink=job.max_shrink)
    if job.decoder == "nvjpeg":
        from optimizer.runtime.preprocess.gpu import GpuPreprocessor

        return GpuPreprocessor(**settings, device=device or 0, tensor=inputs[0])
    return preprocessor
