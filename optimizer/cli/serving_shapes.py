"""The profile that `init` writes: all that the preprocessing can give, and not only what the data happens to hold."""

from collections.abc import Sequence

from optimizer.core.tensors import profiles
from optimizer.core.tensors.description import ModelDescription
from optimizer.data.raw import RawDataSet
from optimizer.runtime import generation
from optimizer.runtime.preprocess.audio import AudioPreprocessor
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.preprocess.text import TextPreprocessor
from optimizer.runtime.profiles import Profile

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.1, 30


def _size_range(data: RawDataSet) -> tuple[int, int] | None:
    """Return the least and the most that its preprocessor can give an axis that is not the batch."""
    match data.build_preprocessor():
        case TextPreprocessor() as text:
            return max(text.tokenizer.num_special_tokens_to_add(False), 1), text.tokenizer.truncation["max_length"]
        case AudioPreprocessor(sampling_rate=rate):
            return round(_SHORTEST_SECONDS * rate), _LONGEST_SECONDS * rate
        case ImagePreprocessor(max_side=int(side), size=None, multiple_of=step):
            return max(step or 1, 32), -(-side // (step or 1)) * (step or 1)
    return None


def infer_profiles(sets: Sequence[RawDataSet], model: ModelDescription, *, gpu: bool) -> list[Profile]:
    """Return profiles of every size that preprocessing can give, or none if those that span the data will do."""
    inputs = model.signature
    has_free_axis = any(isinstance(size, str) for tensor in inputs for size in (tensor.shape or ())[1:])
    if generation.cache_inputs(inputs) or (span := _size_range(sets[0])) is None or not has_free_axis:
        return []
    found = profiles.infer((measured for data in sets for measured in data.batch_shapes(inputs)), inputs)
    for tensor in (tensor for tensor in inputs if tensor.name in found):
        own = found[tensor.name]
        for axis, size in enumerate(tensor.shape or ()):
            # Three channels are no side of an image.
            if axis and isinstance(size, str) and not (len(own["max"]) == 4 and own["max"][axis] <= 3):
                own["min"][axis], own["max"][axis] = min(own["min"][axis], span[0]), max(own["max"][axis], span[1])
    return [
        found,
        *(profiles.for_throughput(found, inputs, model.outputs, text=True) if gpu and sets[0].kind == "text" else ()),
    ]
