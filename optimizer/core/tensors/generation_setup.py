"""The profile that generating needs."""

from typing import Any

from optimizer.runtime import Signature
from optimizer.runtime.generation import IDS, MASK, POSITIONS, GenerationConfig, cache_inputs
from optimizer.runtime.profiles import Profile

# A profile that the recipe does not write reaches this far, or as far as the data does.
_USUAL_LENGTH, _TIMED_PROMPT = 1024, 64
# Where a wide profile costs nothing, it reaches the model's context, and this batch.
_WIDE_BATCH = 256


def _span(least: list[int], usual: list[int], most: list[int]) -> dict[str, Any]:
    return {"min": least, "opt": usual, "max": most}


def generation_profile(
    found: Profile, inputs: Signature, generation: GenerationConfig, batch: int | None, *, wide: bool = False
) -> Profile:
    """Return `found` with all that generating adds. `batch` is the one to time, or None if the recipe wrote `found`."""
    first = next(iter(found.values()))
    low, usual = 1, batch or first["opt"][0]
    high = max(first["max"][0], usual, generation.num_beams, _WIDE_BATCH if wide else 1)
    own = found.get(IDS) if generation.start is None else None
    longest = generation.context if wide else min(generation.context, _USUAL_LENGTH)
    if own:
        longest = max(own["max"][1], longest) if batch else own["max"][1]
    prompt = min(own["opt"][1], _TIMED_PROMPT if batch else longest) if own else 1
    result = {n: _span([low, *s["min"][1:]], [usual, *s["opt"][1:]], [high, *s["max"][1:]]) for n, s in found.items()}
    if generation.start is not None and batch:
        for span in (result[name] for name in (IDS, MASK) if name in result):
            span["min"][1], span["max"][1] = 1, max(span["max"][1], longest)
    for tensor in inputs:
        if tensor in cache_inputs(inputs) and tensor.shape:
            heads, size = int(tensor.shape[1]), int(tensor.shape[3])
            result[tensor.name] = _span([low, heads, 0, size], [usual, heads, 0, size], [high, heads, longest, size])
        elif tensor.name in (generation.tokens, POSITIONS) or (tensor.name == MASK and own):
            most = 2 * longest if tensor.name == MASK else longest
            result[tensor.name] = _span([low, 1], [usual, prompt], [high, most])
        elif tensor.name not in result and tensor.shape:
            result[tensor.name] = _span(*([size, *map(int, tensor.shape[1:])] for size in (low, usual, high)))
    return result
