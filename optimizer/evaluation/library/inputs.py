"""How our inputs for an item differ from a library's, and which setting would explain it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from optimizer.data.preprocessing import FILTER, SIZES, VALUES
from optimizer.frameworks.stated import PREPROCESSING
from optimizer.runtime import Array, Feed, Signature, np
from optimizer.runtime.preprocess import Preprocessor
from optimizer.runtime.preprocess.images import PIXEL_MASK, PIXELS, ImagePreprocessor, image_input
from optimizer.runtime.preprocess.text import TextPreprocessor
from optimizer.runtime.preprocess.text_items import encoding_field
from optimizer.runtime.tensors import spell

# In levels of 255: the mean and the largest difference that two implementations of one resize have by rounding.
_MEAN_LEVELS, _MOST_LEVELS = 0.6, 4
_TIED_PIXELS = 0.05
_FLAT_COLOURS = ((200, 90, 30), (20, 150, 240))
_VALUE_KEYS = (*VALUES, "color", "pixel_range")
_GEOMETRY_KEYS = (*SIZES, *FILTER, "fit", "rounding", "multiple_rounding", "centering", "fill", "crop_fill")
_LIBRARY_NAMES = {"ids": "input_ids", "type_ids": "token_type_ids", "attention_mask": "attention_mask"}
_AUDIO_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Difference:
    stage: str
    problem: str
    # The keys of a data set that decide it.
    settings: tuple[str, ...] = ()


def _standardised(pixels: Array) -> Array:
    """Return an image as one plane that does not depend on scale, mean, deviation or the order of colours."""
    planes = pixels - pixels.mean(axis=(1, 2), keepdims=True)
    return np.asarray((planes / (planes.std(axis=(1, 2), keepdims=True) + 1e-6)).mean(axis=0))


def _same_picture(ours: Array, theirs: Array) -> bool:
    return bool(np.abs(_standardised(ours) - _standardised(theirs)).mean() < 0.03)


def _compare_values(ours: ImagePreprocessor, inputs: Signature, prepare: Callable[[Any], Feed]) -> Difference | None:
    """Compare the middle of flat images, which no resize changes."""
    from PIL import Image

    for colour in _FLAT_COLOURS:
        image = Image.new("RGB", (96, 96), colour)
        sides = (_planes(ours, inputs, next(ours.prepare([image], inputs)).feed), prepare(image)[PIXELS][0])
        got, wanted = (planes[:, planes.shape[1] // 2, planes.shape[2] // 2] for planes in sides)
        if got.shape != wanted.shape or _levels(ours, got[:, None, None] - wanted[:, None, None]).max() > _MEAN_LEVELS:
            problem = f"the colour {colour} becomes {np.round(got, 3)} here, and {np.round(wanted, 3)} there"
            flipped = np.allclose(got[::-1], wanted, atol=0.5 * np.ptp(wanted))
            return Difference(PREPROCESSING, problem, ("color",) if flipped else VALUES)
    return None


def _planes(ours: ImagePreprocessor, inputs: Signature, feed: Feed) -> Array:
    image = image_input(inputs)
    assert image is not None
    pixels = np.asarray(feed[image.name][0], np.float32)
    return pixels.transpose(2, 0, 1) if ours.channels_last(image) else pixels


def _levels(ours: ImagePreprocessor, difference: Array) -> Array:
    return np.asarray(np.abs(difference * np.array(ours.std)[:, None, None] / ours.scale))


def _compare_images(
    ours: ImagePreprocessor,
    inputs: Signature,
    feed: Feed,
    theirs: Feed,
    stated: set[str],
    prepare: Callable[[Any], Feed],
) -> Difference | None:
    got, wanted = _planes(ours, inputs, feed), theirs.get(PIXELS, np.zeros((1, 0)))
    if wanted.ndim != 4 or len(wanted) != 1:
        return Difference(PREPROCESSING, f"its processor gives {spell(wanted.shape)}, which is not one image")
    own_values = stated.isdisjoint(_VALUE_KEYS) and np.issubdtype(feed[inputs[0].name].dtype, np.floating)
    if own_values and (found := _compare_values(ours, inputs, prepare)):
        return found
    if not stated.isdisjoint(_GEOMETRY_KEYS):
        return None
    if ours.line_height and got.shape[1:] == ours.padded_size(*wanted.shape[2:]):
        got = got[..., : wanted.shape[3]]
    if got.shape != wanted[0].shape:
        problem = f"the image is {spell(got.shape)} here, and {spell(wanted[0].shape)} there"
        return Difference(PREPROCESSING, problem, ("resize", "crop", "max_side", "multiple_of", "pad_to"))
    if PIXEL_MASK in feed and PIXEL_MASK in theirs and abs(feed[PIXEL_MASK].mean() - theirs[PIXEL_MASK].mean()) > 0.05:
        return Difference(PREPROCESSING, f"`{PIXEL_MASK}` hides another share of the image", ("pad_to",))
    levels = _levels(ours, got - wanted[0])
    if ours.interpolation.startswith("nearest") and (levels > _MOST_LEVELS).mean() < _TIED_PIXELS:
        # A library's own back ends break ties in different ways.
        levels[levels > _MOST_LEVELS] = 0
    if own_values:
        if levels.mean() <= _MEAN_LEVELS and np.quantile(levels, 0.999) <= _MOST_LEVELS:
            return None
    elif _same_picture(got, wanted[0]) or ours.letterbox or ours.pads:
        return None
    blocks = (side[:, : side.shape[1] // 8 * 8, : side.shape[2] // 8 * 8] for side in (got, wanted[0]))
    blurred = [side.reshape(len(side), side.shape[1] // 8, 8, -1, 8).mean(axis=(2, 4)) for side in blocks if side.size]
    settings = FILTER if blurred and _same_picture(*blurred) else ("resize", "crop", "letterbox", "centering", *FILTER)
    return Difference(PREPROCESSING, f"its pixels differ by {levels.mean():.2g} of 255 on average", settings)


def _compare_tokens(inputs: Signature, ours: Feed, theirs: Feed) -> Difference | None:
    ids = theirs["input_ids"][0]
    absent = {"token_type_ids": np.zeros_like(ids), "attention_mask": np.ones_like(ids)}
    fields = {_LIBRARY_NAMES.get(encoding_field(tensor), ""): tensor.name for tensor in reversed(inputs)}
    for name in filter(fields.__contains__, _LIBRARY_NAMES.values()):
        got, wanted = ours[fields[name]][0], theirs[name][0] if name in theirs else absent[name]
        if len(got) != len(wanted):
            problem = f"it has {len(got)} tokens here, and {len(wanted)} there"
            return Difference(PREPROCESSING, problem, ("max_length", "prefix", "tokenizer"))
        # Which token pads does not matter where the mask hides it.
        hidden = theirs["attention_mask"][0] == 0 if "attention_mask" in theirs and name != "attention_mask" else False
        if len(places := np.flatnonzero((got != wanted) & ~np.asarray(hidden))):
            at = slice(places[0], places[0] + 6)
            problem = f"from token {places[0]}, `{name}` is {got[at].tolist()} here, and {wanted[at].tolist()} there"
            settings = {"token_type_ids": ("token_types",), "attention_mask": ("pad_side",)}
            return Difference(PREPROCESSING, problem, settings.get(name, ("cut_side", "prefix", "tokenizer")))
    return None


def _compare_audio(ours: Feed, theirs: Feed) -> Difference | None:
    got, wanted = (
        next(array for array in feed.values() if array.dtype.kind == "f" and array.size) for feed in (ours, theirs)
    )
    # A fixed input is longer than the clip.
    got = got[:, : wanted.shape[1]] if got.ndim == wanted.ndim == 2 and not got[:, wanted.shape[1] :].any() else got
    if got.size != wanted.size:
        problem = f"the clip is {spell(got.shape)} here, and {spell(wanted.shape)} there"
        return Difference(PREPROCESSING, problem, ("sampling_rate", "hop"))
    if (error := np.abs(got.ravel() - wanted.ravel()).max() / (np.abs(wanted).max() or 1)) > _AUDIO_TOLERANCE:
        return Difference(PREPROCESSING, f"its values differ by {error:.2g} of their size", ("normalize", "window"))
    return None


def compare_inputs(
    preprocessor: Preprocessor,
    inputs: Signature,
    ours: Feed,
    theirs: Feed,
    stated: Collection[str],
    prepare: Callable[[Any], Feed],
) -> Difference | None:
    """What the recipe states of an image is not compared. `prepare` is the library's."""
    if isinstance(preprocessor, ImagePreprocessor):
        return _compare_images(preprocessor, inputs, ours, theirs, set(stated), prepare)
    if isinstance(preprocessor, TextPreprocessor):
        return _compare_tokens(inputs, ours, theirs)
    return _compare_audio(ours, theirs)
