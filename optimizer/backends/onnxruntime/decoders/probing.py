"""Finds what a decoder's masks and rotary angles are by computing them, since each architecture spells them anew."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Array, Feed, name_of, tidy
from calibration.graphs.session import Session
from optimizer.runtime.generation import DECODER_IDS, IDS, MASK, PAST, POSITIONS

# A score with this added has no weight after a softmax.
_MASKED = -1e4
_NEW, _UNPADDED = 3, 5


def read_inputs(value: ir.Value) -> set[str]:
    """Return the graph's inputs whose values it depends on. Their shapes do not count."""
    seen, waiting = {value}, [value]
    for current in waiting:
        node = current.producer()
        sources = {v for v in node.inputs if v is not None} - seen if node and node.op_type != "Shape" else set()
        seen |= sources
        waiting += sources
    return {name_of(each) for each in seen if each.is_graph_input()}


@dataclass(frozen=True)
class Prober:
    # A copy that stays as it was exported. Its tensors are found by their names.
    model: ir.Model
    # The most tokens that a text has.
    context: int

    def _compute(self, values: list[ir.Value], mask: Array, new: int) -> list[Array]:
        """Return these tensors of a call that reads the last `new` of the tokens that `mask` covers."""
        part = self.model.clone()
        known = {value.name: value for node in part.graph for value in node.outputs}
        part.graph.outputs.clear()
        part.graph.outputs.extend(known[value.name] for value in values)
        rows, total = mask.shape
        ids = np.zeros((rows, new), np.int64)
        feed: Feed = {IDS: ids, DECODER_IDS: ids, MASK: mask, POSITIONS: ids + np.arange(total - new, total)}
        for value in list(tidy(part).graph.inputs):
            if not value.uses():
                part.graph.inputs.remove(value)
            elif value.name not in feed and value.dtype:
                sizes = [size if isinstance(size, int) else 1 for size in value.shape or ()]
                sizes[0] = rows
                sizes[2:3] = [total - new] if name_of(value).startswith(PAST) else sizes[2:3]
                feed[name_of(value)] = np.zeros(sizes, value.dtype.numpy())
        return list(Session(part, optimize=False).run(feed).values())

    def causal_window(self, bias: ir.Value, *, padded: bool) -> int | None:
        """If `bias` only hides padding and later tokens: how many tokens one sees, or -1 for all. Otherwise None."""
        if not read_inputs(bias) <= ({MASK} if padded else set()):
            return None
        mask = np.ones((2, self.context), np.int64)
        mask[1, :-_UNPADDED] = not padded
        (found,) = self._compute([bias], mask, _NEW)
        if found.ndim != 4 or found.shape[2:] != (_NEW, self.context) or not ((found == 0) | (found <= _MASKED)).all():
            return None
        window = int((found[0, 0, -1] == 0).sum())
        back = np.arange(self.context - _NEW, self.context)[:, None] - np.arange(self.context)
        seen = (back >= 0) & (back < window) & (mask[:, None, None] != 0)
        return None if ((found == 0) != seen).any() else -1 if window == self.context else window

    def rotary_tables(self, cos: ir.Value, sin: ir.Value) -> list[Array] | None:
        """Return each as `[positions, half a head]`, if a position alone decides it and its two halves are equal."""
        own = (value for node in self.model.graph for value in node.outputs if value.name in (cos.name, sin.name))
        if set().union(*map(read_inputs, own)) != {POSITIONS}:
            return None
        lengths = self.context, min(_UNPADDED, self.context)
        whole, start = (self._compute([cos, sin], np.ones((1, length), np.int64), length) for length in lengths)
        if any(table.shape[:-1] != (1, 1, self.context) for table in whole):
            return None
        halves = [np.split(table[0, 0], 2, axis=1) for table in whole]
        # Some models stretch their angles once a text is long.
        steady = all(np.allclose(a[:, :, : b.shape[2]], b, atol=1e-3) for a, b in zip(whole, start, strict=True))
        return [first for first, _ in halves] if steady and all(np.array_equal(a, b) for a, b in halves) else None
