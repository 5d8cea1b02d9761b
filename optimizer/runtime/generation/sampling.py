"""Draws the next token: the best one after Gumbel noise is added to the scores.

The noise is a hash of the text's seed, the step and the token. So no text depends on the others in its batch, and a
GPU, whose kernel has the same hash, draws what the host would.
"""

import secrets
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from optimizer.runtime import Array, np


def _mix(numbers: Array) -> Array:
    """Scramble 32-bit numbers, with the constants of MurmurHash3's last step."""
    numbers = (numbers ^ numbers >> 16) * np.uint32(0x85EBCA6B)
    numbers = (numbers ^ numbers >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(numbers ^ numbers >> 16)


@dataclass(frozen=True)
class Sampler:
    """The settings have the meanings of Transformers' own."""

    temperature: float
    # 0 and 1 leave every token in.
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    # One for each row.
    seeds: Sequence[int] = ()

    def for_prompts(self, prompts: Sequence[Sequence[int]]) -> Self:
        """Return it with a seed for each. Given `seed`, they differ by the prompt, or all would favour like tokens."""
        if self.seed is None:
            return replace(self, seeds=[secrets.randbits(32) for _ in prompts])
        return replace(self, seeds=[zlib.crc32(f"{self.seed} {prompt}".encode()) for prompt in prompts])

    def _candidates(self, scores: Array) -> Array:
        least = np.partition(scores, -self.top_k)[-self.top_k] if 0 < self.top_k < len(scores) else -np.inf
        if self.top_p < 1:
            ranked = np.sort(scores[scores >= least])[::-1]
            mass = np.exp(ranked - ranked[0]).cumsum(dtype=np.float64)
            least = ranked[np.searchsorted(mass, self.top_p * mass[-1]).clip(max=len(ranked) - 1)]
        return np.flatnonzero(scores >= least)

    def draw(self, logits: Array, row: int, step: int) -> int:
        scores = (logits.astype(np.float32) - logits.max()) / np.float32(self.temperature)
        if not len(tokens := self._candidates(scores)):
            # They are all NaN, which the greedy choice also passes on.
            return 0
        key = _mix(_mix(np.array([step], np.uint32)) ^ np.uint32(self.seeds[row]))
        uniform = ((_mix(_mix(tokens.astype(np.uint32)) ^ key) >> 9).astype(np.float32) + 0.5) / 2**23
        return int(tokens[(scores[tokens] - np.log(-np.log(uniform))).argmax()])
