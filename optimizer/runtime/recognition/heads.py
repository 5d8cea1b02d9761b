"""What a model's last layer gives, for the tasks that take one row of numbers from each sample."""

import re
from collections.abc import Sequence

from optimizer.runtime import InputError, np, suggest
from optimizer.runtime.recognition import ModelInfo

_FEATURES = re.compile("embed|hidden|feat|pool", re.IGNORECASE)


def rows(model: ModelInfo) -> dict[str, int]:
    """Return the float outputs that have one row for each sample, with its width: `[N]`, `[N, C]` or `[N, C, 1, 1]`."""
    found = {}
    for tensor in model.outputs:
        # These have a score for each token.
        if tensor.name.startswith(("start_", "end_")):
            continue
        shape = model.shape(tensor.name) if "float" in tensor.dtype else ()
        sizes = [size for size in shape[1:] if size != 1] or [1]
        # With three axes, the second is more likely tokens or frames, of which a trial may have had one.
        if len(shape) in (1, 2, 4) and len(sizes) == 1 and isinstance(sizes[0], int):
            found[tensor.name] = sizes[0]
    return found


def named_as_features(output: str) -> bool:
    return bool(_FEATURES.search(output))


def is_auxiliary(output: str) -> bool:
    """Whether it is named like a head that only helps in training."""
    return output.lower().startswith("aux")


def head(model: ModelInfo) -> str | None:
    """Return the first output of `rows` that may be a prediction, and not the features that one is made from."""
    if model.annotated:
        return None
    if model.architecture and not model.architecture.endswith("Classification") and "logits" not in rows(model):
        return None
    return next((name for name in rows(model) if not named_as_features(name)), None)


def choose_output(model: ModelInfo, output: str | None) -> tuple[str, int]:
    """Return the output that the recipe names, or else the likeliest, with its width."""
    found = rows(model)
    if not found:
        raise InputError("no output has one row of numbers for each sample.")
    if output is not None and output not in found:
        raise InputError(f"`{output}` is not an output with one row for each sample. {suggest(output, found)}")
    output = output or head(model) or next(iter(found))
    return output, found[output]


def angles(labels: Sequence[str]) -> list[int]:
    """Return the degrees that each label names, or nothing unless all name some."""
    found = [re.search("(?<![0-9])(0|90|180|270)(?![0-9])", label) for label in labels]
    return [int(each[0]) for each in found if each] if all(found) else []


def turns_lines(model: ModelInfo, labels: Sequence[str] = ()) -> bool:
    """Whether it classifies an earlier stage's lines of text by angles, or in two classes that have no names."""
    if not model.lines or (output := head(model)) is None:
        return False
    return bool(angles(names)) if (names := labels or model.own_classes) else rows(model)[output] == 2


def may_rerank(model: ModelInfo) -> bool:
    """Whether a single score may be a passage's relevance to a query."""
    cross_encoder = model.config.keys() & {"sbert_ce_default_activation_function", "sentence_transformers"}
    saved_as_one = model.files.settings("config_sentence_transformers.json").get("model_type") == "CrossEncoder"
    return model.items == "text" and ((model.grouped and model.paired) or bool(cross_encoder) or saved_as_one)


def has_targets(model: ModelInfo, width: int) -> bool:
    """Whether the labels are quantities, one for each of `width` numbers, and not classes or their probabilities."""
    labels = model.labels
    if labels is None or labels.dtype.kind not in "fiu" or labels.size != width * len(labels):
        return False
    shares = width > 1 and labels.min() >= 0 and np.allclose(labels.reshape(-1, width).sum(axis=1), 1, atol=1e-3)
    return not shares and not np.isin(labels, (0, 1, -100)).all()
