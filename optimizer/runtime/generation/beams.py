"""Beam search, which keeps and ends each text's beams as Transformers does."""

from optimizer.runtime import Array, np
from optimizer.runtime.activations import log_softmax
from optimizer.runtime.generation import GenerationConfig
from optimizer.runtime.generation.rules import apply_rules
from optimizer.runtime.generation.sequences import Sequences


class _Beams:
    """Those of one text."""

    def __init__(self, settings: GenerationConfig, row: int, most: int) -> None:
        self._settings, self._most = settings, most
        # Each beam's row of the batch. All begin alike, so only the first may be continued.
        self.rows = np.full(settings.num_beams, row)
        self._totals = np.where(np.arange(settings.num_beams), -1e9, 0).astype(np.float32)
        # The score and the new tokens of the best that have ended, best first.
        self.finished: list[tuple[float, list[int]]] = []

    def _cannot_improve(self, new: int) -> bool:
        stopping, penalty = self._settings.early_stopping, self._settings.length_penalty
        length = self._most if stopping == "never" and penalty > 0 else new
        return stopping is True or self._totals[0] / length**penalty <= self.finished[-1][0]

    def advance(self, sequences: Sequences, new: int) -> Array:
        """Choose the `new`th token. Return it for each beam that goes on, whose parents `rows` then holds."""
        settings, width, texts = self._settings, self._settings.num_beams, list(map(sequences.text, self.rows))
        rows = zip(log_softmax(sequences.logits()[self.rows].astype(np.float32)), texts, strict=True)
        scores = np.stack([apply_rules(settings, row, text, new - 1, self._most) for row, text in rows])
        flat = ((log_softmax(scores) if settings.renormalize_logits else scores) + self._totals[:, None]).ravel()
        # Enough that `width` go on, even if each beam's best tokens all end it.
        count = max(2, 1 + len(settings.stop)) * width
        best = np.argpartition(-flat, count - 1)[:count]
        best = best[np.argsort(-flat[best], kind="stable")]
        beams, tokens = np.divmod(best, scores.shape[1])
        ends = np.isin(tokens, settings.stop) | (new == self._most)
        for n in np.flatnonzero(ends[:width]):
            text = [*texts[beams[n]], int(tokens[n])]
            self.finished.append((flat[best[n]] / new**settings.length_penalty, text[-new:]))
        self.finished = sorted(self.finished, key=lambda each: -each[0])[:width]
        going = np.flatnonzero(~ends)[:width]
        self._totals = flat[best[going]]
        if len(going) and len(self.finished) == width and self._cannot_improve(new):
            going = going[:0]
        self.rows = self.rows[beams[going]]
        return np.asarray(tokens[going])


def search(settings: GenerationConfig, sequences: Sequences, most: int) -> list[list[int]]:
    """Return the new tokens of each text's best beam."""
    running = searches = [_Beams(settings, row, most) for row in range(len(sequences))]
    for new in range(1, most + 1):
        tokens = np.concatenate([beams.advance(sequences, new) for beams in running])
        if not (running := [beams for beams in running if len(beams.rows)]):
            break
        sequences.keep(np.concatenate([beams.rows for beams in running]))
        sequences.add(tokens)
        for beams, rows in zip(running, np.arange(len(tokens)).reshape(len(running), -1), strict=True):
            beams.rows = rows
    return [beams.finished[0][1] for beams in searches]
