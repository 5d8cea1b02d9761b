"""Beam search for one prompt, which keeps and ends its beams as Transformers does."""

from collections.abc import Callable

from optimizer.runtime import Array, np
from optimizer.runtime.activations import log_softmax
from optimizer.runtime.generation import GenerationConfig
from optimizer.runtime.generation.rules import apply_rules

# From each beam's tokens so far, and the beam of the last call that it continues, to the logits of its next token.
Advance = Callable[[list[list[int]], Array], Array]


def _cannot_improve(settings: GenerationConfig, running: float, worst: float, new: int, most: int) -> bool:
    length = most if settings.early_stopping == "never" and settings.length_penalty > 0 else new
    return settings.early_stopping is True or running / length**settings.length_penalty <= worst


def search(settings: GenerationConfig, advance: Advance, prompt: list[int], most: int) -> list[int]:
    """Return the new tokens of the best text."""
    width = settings.num_beams
    texts, parents = [prompt] * width, np.arange(width)
    # All beams begin alike, so only the first may be continued.
    totals = np.where(parents, -1e9, 0).astype(np.float32)
    finished: list[tuple[float, list[int]]] = []
    for new in range(1, most + 1):
        rows = zip(log_softmax(advance(texts, parents).astype(np.float32)), texts, strict=True)
        scores = np.stack([apply_rules(settings, row, text, new - 1, most) for row, text in rows])
        flat = ((log_softmax(scores) if settings.renormalize_logits else scores) + totals[:, None]).ravel()
        # Enough that `width` go on, even if each beam's best tokens all end it.
        count = max(2, 1 + len(settings.stop)) * width
        best = np.argpartition(-flat, count - 1)[:count]
        best = best[np.argsort(-flat[best], kind="stable")]
        beams, tokens = np.divmod(best, scores.shape[1])
        longer = [[*texts[beam], int(token)] for beam, token in zip(beams, tokens, strict=True)]
        ends = np.isin(tokens, settings.stop) | (new == most)
        finished += [(flat[best[n]] / new**settings.length_penalty, longer[n]) for n in np.flatnonzero(ends[:width])]
        finished = sorted(finished, key=lambda each: -each[0])[:width]
        going = np.flatnonzero(~ends)[:width]
        texts, parents, totals = [longer[n] for n in going], beams[going], flat[best[going]]
        if texts and len(finished) == width and _cannot_improve(settings, totals[0], finished[-1][0], new, most):
            break
    return finished[0][1][len(prompt) :]
