"""The ways to read a detector that gives a box and a row of scores for each candidate, and what its outputs favour."""

import re
from collections.abc import Sequence
from itertools import product
from typing import Any

from optimizer.runtime import Array, np
from optimizer.runtime.activations import softmax
from optimizer.runtime.recognition import ModelInfo, Reading

# The share of the candidates that must bear a reading out. A few boxes are inside out in any model.
_NEARLY_ALL, _MOST = 0.98, 0.8
_FEWEST = 4
_BOX_NAMES, _SCORE_NAMES = "box|loc", "score|conf|logit|prob|cls|class"


def _sizes(model: ModelInfo, name: str) -> list[int | str]:
    """Return an output's shape after its batch axis, if it has one, and without axes of one."""
    shape = list(model.shape(name))
    batched = len(shape) > 2 or (len(shape) == 2 and (shape[0] == 1 or isinstance(shape[0], str)))
    return [size for size in shape[batched:] if size != 1]


def find_outputs(model: ModelInfo) -> tuple[str, ...]:
    """Return the outputs that have each candidate's scores and its box, by their shapes and then by their names."""
    sizes = {tensor.name: _sizes(model, tensor.name) for tensor in model.outputs if "float" in tensor.dtype}
    places = [name for name, own in sizes.items() if own[1:] == [4] and isinstance(own[0], int) and own[0] >= _FEWEST]
    pairs = [(name, box) for box in places for name, own in sizes.items() if name != box and own[:1] == sizes[box][:1]]
    pairs = [(name, box) for name, box in pairs if len(sizes[name]) <= 2 and box in model.trial]
    named = [(a, b) for a, b in pairs if re.search(_SCORE_NAMES, a, re.I) and re.search(_BOX_NAMES, b, re.I)]
    shares = [(name, box) for name, box in pairs if _are_probabilities(model.trial[name])]
    sums = [(name, box) for name, box in shares if _add_up(model.trial[name])]
    return next((found[0] for found in (named, pairs, shares, sums) if len(found) == 1), ())


def _are_probabilities(scores: Array) -> bool:
    return bool(scores.min() >= -1e-3 and scores.max() <= 1.001)


def _add_up(scores: Array) -> bool:
    return bool(np.allclose(scores.sum(axis=-1), 1, atol=1e-3))


def _backgrounds(scores: Array, labels: Sequence[str]) -> dict[str, bool]:
    """Return where the background may be, and whether that is likely. In a trial, nearly all is background."""
    if (count := scores.shape[1]) == 1:
        return {"none": True}
    logits = not _are_probabilities(scores)
    chances = softmax(scores) if logits else scores
    ends = {"first": 0, "last": count - 1}
    named = [end for end, at in ends.items() if len(labels) == count and re.search("(?i)back|^bg$", labels[at])]
    leading = [
        end
        for end, at in ends.items()
        if (scores.argmax(axis=1) == at).mean() > _MOST and chances[:, at].mean() > 0.5 and scores[:, at].mean() > 0
    ]
    has_one = len(labels) == count - 1 or (not logits and _add_up(scores))
    stated = len(labels) == count and not has_one
    likely = named or (["none"] if stated else leading or (list(ends) if has_one else ["none"]))
    return {end: end in likely for end in ("none", *ends) if end != "none" or len(labels) != count - 1}


def _formats(places: Array, extent: Sequence[float], *, usual: bool) -> dict[str, bool]:
    """Return the boxes' possible forms, and whether each is likely. `extent` is the input's width and height."""
    ordered = (places[:, 2:] >= places[:, :2]).all(axis=1).mean() >= _NEARLY_ALL
    sized = (places[:, 2:] >= 0).all(axis=1).mean() >= _NEARLY_ALL and np.median(places[:, :2]) > 0
    middles = (places[:, :2] + places[:, 2:]) / 2 if ordered else places[:, :2]
    # A grid is listed row by row, so its x often jumps back, and its y seldom does.
    first, second = (np.diff(middles, axis=0) < -np.ptp(middles, axis=0) / 2).sum(axis=0)
    across, down = first > 2 * second + 1, second > 2 * first + 1
    if ordered:
        found = {"xyxy": not down, "yxyx": down or not (across or usual)}
        return found | dict.fromkeys(("cxcywh", "xywh") * bool(sized), False)
    # A grid's centres lie evenly about the input's.
    centred, cornered = (np.abs((middles + k * places[:, 2:]).mean(axis=0) / extent - 0.5).sum() for k in (0, 0.5))
    return (
        {"cxcywh": not (across and 2 * cornered < centred), "xywh": not (across and 2 * centred < cornered)}
        if sized
        else {}
    )


def readings(
    model: ModelInfo, outputs: Sequence[str], labels: Sequence[str], size: tuple[int, int] | None
) -> list[Reading]:
    """Return each reading that fits the trial, the likely ones first. `size` is the input's, if that is fixed."""
    places = model.trial[outputs[1]].reshape(-1, 4).astype(float)
    scores = model.trial[outputs[0]].reshape(len(places), -1).astype(float)
    # Boxes at the edge reach well over it.
    normalized = bool(np.quantile(places, 0.9) <= 2)
    extent = (1, 1) if normalized else size[::-1] if size else 2 * places[:, :2].mean(axis=0)
    backgrounds, logits = _backgrounds(scores, labels), not _are_probabilities(scores)
    usual = bool(backgrounds.get("first") and not logits and re.search("box", outputs[1], re.I))
    found = []
    for (form, fits), (end, likely) in product(_formats(places, extent, usual=usual).items(), backgrounds.items()):
        activation = "none" if not logits else "sigmoid" if end == "none" else "softmax"
        settings: dict[str, Any] = {"box_format": form, "background": end, "activation": activation}
        found.append(Reading(settings | {"normalized": normalized}, bool(fits and likely)))
    return sorted(found, key=lambda each: not each.likely)
