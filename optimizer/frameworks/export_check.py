"""Whether an export computes what its source does, and if not, what to do about it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.session import Session
from optimizer.frameworks import rounding_error
from optimizer.runtime import Array, Feed
from optimizer.runtime.tensors import spell

_RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
_RANKING = ("TopK", "NonMaxSuppression")
# An error within this many times the tolerance may be rounding.
_NEAR_MISS = 10
# Inputs are perturbed by this share of their spread, and a few times what that does to an output is forgiven.
_PERTURBATION, _NOISE_FACTOR = 1e-5, 4


def _random_nodes(model: ir.Model) -> list[ir.Node]:
    def drops(node: ir.Node) -> bool:
        return node.op_type == "Dropout" and bool(graph.constant(graph.operand(node, 2)))

    return [node for node in model.graph.all_nodes() if node.op_type in _RANDOM or drops(node)]


def _ranked_outputs(model: ir.Model) -> set[str]:
    """Return the outputs that depend on which candidates a ranking picked, and in what order."""
    picked: set[ir.Value | None] = set()
    for node in model.graph:
        ranks_inside = any(inner.op_type in _RANKING for body in graph.subgraphs(node) for inner in body.all_nodes())
        if ranks_inside or picked.intersection(node.inputs):
            picked.update(node.outputs)
        elif node.op_type in _RANKING:
            picked.add(node.outputs[-1])
    return {graph.name_of(value) for value in model.graph.outputs if value in picked}


def advice(model: ir.Model, error: float, tolerance: float) -> str:
    """Return the likely cause of an error of this size in the export `model`, and the way out."""
    if random := _random_nodes(model):
        return (
            f"The graph draws random numbers in {random[0].op_type} (node {random[0].name}). "
            "Turn that off for inference, or make the noise an input."
        )
    if error <= _NEAR_MISS * tolerance:
        return f"That is near enough to be rounding. If it does no harm, set `export: {{tolerance: {2 * error:.1g}}}`."
    return (
        "Most likely the model branches or loops on an input's size or values, and tracing kept only the path that the "
        "example took. Write that with tensor operations, `torch.cond` or `tf.cond`, or keep the example, the data and "
        "the profiles on one side of it."
    )


def _perturb(feed: Feed, sign: int) -> Feed:
    random = np.random.default_rng(0)
    perturbed = dict(feed)
    for name, array in feed.items():
        if array.dtype.kind == "f" and array.size > 1:
            # Never by more than that share of the value itself, so that zeros and small neighbours keep their meaning.
            step = sign * _PERTURBATION * np.minimum(np.abs(array), array.std()) * random.standard_normal(array.shape)
            perturbed[name] = (array + step).astype(array.dtype)
    return perturbed


@dataclass(frozen=True)
class Difference:
    """The error of the output that differs most, and a sentence about it."""

    error: float
    description: str


class ExportChecker:
    """Runs an export, and compares its outputs with the source's, batch after batch."""

    def __init__(self, path: Path, tolerance: float, session: Session | None = None) -> None:
        self.tolerance = tolerance
        self._model, self.session = graph.load(path), session or Session(path)
        self._ranked = _ranked_outputs(self._model)
        self._random = bool(_random_nodes(self._model))
        self._earlier = {name: np.empty(0) for name in self.session.outputs}

    def advice(self, error: float = math.inf) -> str:
        return advice(self._model, error, self.tolerance)

    def difference(self, feed: Feed, outputs: Sequence[Array]) -> Difference:
        """Run the export on `feed`, and compare it with `outputs`, which are the source's."""
        got = self.session.run(feed)
        if len(outputs) != len(got):
            return Difference(math.inf, f"the source gives {len(outputs)} outputs, and the export {len(got)}")
        wanted = dict(zip(got, map(np.asarray, outputs), strict=True))
        worst = self._worst_difference(wanted, got, [])
        if worst.error > self.tolerance and not self._random:
            # What the slightest change of the inputs moves as far is rounding: a near tie, or a difference of equals.
            worst = self._worst_difference(wanted, got, [self.session.run(_perturb(feed, sign)) for sign in (-1, 1)])
        for name, array in wanted.items():
            if array.dtype.kind == "f":
                seen = np.append(self._earlier[name], rounding_error.sample(array))
                self._earlier[name] = rounding_error.sample(seen)
        return worst

    def _worst_difference(self, wanted: Feed, got: Feed, perturbed: Sequence[Feed]) -> Difference:
        differences = []
        for name, array in wanted.items():
            with np.errstate(all="ignore"):
                found = self._compare_output(name, array, got[name], [outputs[name] for outputs in perturbed])
                if found.error > self.tolerance and name in self._ranked and not self._random:
                    tied = max(map(rounding_error.count_cutoff_ties, wanted.values()))
                    if rounding_error.same_rows(array, got[name], self.tolerance, tied):
                        found = Difference(0.0, f"`{name}` differs only where its ranking has ties")
            differences.append(found)
        return max(differences, key=lambda difference: difference.error)

    def _compare_output(self, name: str, wanted: Array, got: Array, perturbed: Sequence[Array]) -> Difference:
        # `squeeze()` drops a batch of one in the framework, and not in the export.
        if wanted.squeeze().shape != got.squeeze().shape:
            return Difference(math.inf, f"`{name}` is {spell(got.shape)}, and the source's is {spell(wanted.shape)}")
        wanted = wanted.reshape(got.shape)
        perturbed = [array for array in perturbed if array.shape == got.shape and array.size]
        if got.dtype.kind != "f":
            error = rounding_error.mismatch_rate(wanted, got, np.any([array != got for array in perturbed], axis=0))
        else:
            moved = np.nan_to_num(np.max([np.abs(array - got) for array in perturbed], axis=0, initial=0), posinf=0)
            error = rounding_error.relative_error(wanted, got, self._earlier[name], _NOISE_FACTOR * moved)
        if math.isinf(error):
            return Difference(error, f"`{name}` is NaN or infinite in one and not in the other")
        text = f"`{name}` is off by {error:.3g} of what varies, and `tolerance` is {self.tolerance:g}"
        return Difference(error, text)
