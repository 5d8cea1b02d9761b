"""How a model's files say that its images are prepared, whichever library wrote them."""

from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated import Stated, image_processor, paddle, timm
from optimizer.runtime import InputError


def read_images(model: ModelFiles) -> Stated:
    try:
        if config := model.settings("config.json").get("pretrained_cfg"):
            return timm.read(config)
        return image_processor.read(model) or paddle.read(model.settings("inference.yml"))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"the preprocessing of {model.reference} is not understood ({error!r}). "
            "Write `resize`, `mean` and `std` in the data set."
        ) from error
