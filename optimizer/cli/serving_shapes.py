"""The profile that `init` writes: all that the preprocessing can give, and not only what the data happens to hold."""

from __future__ import annotations

from optimizer.data import DataSet
from optimizer.data.listening import Listening
from optimizer.data.preprocessing import Preprocessing
from optimizer.data.tokenizing import Tokenizing
from optimizer.tensors import generation, profiles
from optimizer.tensors.profiles import Profile
from optimizer.tensors.signature import Signature

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.1, 30


def _span(data: DataSet) -> tuple[int, int] | None:
    """Of an axis that is not the batch."""
    if isinstance(data, Tokenizing):
        tokenizer = data.tokenizer_for()
        return max(tokenizer.num_special_tokens_to_add(False), 1), tokenizer.truncation["max_length"]
    if isinstance(data, Listening):
        return round(_SHORTEST_SECONDS * data.sampling_rate), _LONGEST_SECONDS * data.sampling_rate
    if isinstance(data, Preprocessing) and data.max_side and data.size is None:
        step = data.multiple_of or 1
        return max(step, 32), -(-data.max_side // step) * step
    return None


def profile(sets: list[DataSet], inputs: Signature) -> Profile | None:
    """None if the one that spans the data will do."""
    if (
        generation.cache(inputs)
        or (span := _span(sets[0])) is None
        or not any(isinstance(size, str) for t in inputs for size in (t.shape or ())[1:])
    ):
        return None
    found = profiles.infer((measured for data in sets for measured in data.measures(inputs)), inputs)
    for tensor in (tensor for tensor in inputs if tensor.name in found):
        own = found[tensor.name]
        for axis, size in enumerate(tensor.shape or ()):
            # Three channels are no side of an image.
            if axis and isinstance(size, str) and not (len(own["max"]) == 4 and own["max"][axis] <= 3):
                own["min"][axis], own["max"][axis] = min(own["min"][axis], span[0]), max(own["max"][axis], span[1])
    return found
