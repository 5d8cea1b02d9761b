"""Tries quantised models on tuning data: to meet an accuracy budget, and to say which layers lose the accuracy."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

import onnx_ir as ir

from calibration.graphs import cost
from calibration.graphs.session import Session
from calibration.search import sensitivity
from calibration.search.budget import BudgetSearch
from calibration.search.sensitivity import LayerCompressor
from optimizer.api import Context
from optimizer.evaluation.evaluator import Evaluator
from optimizer.evaluation.margins import Budget
from optimizer.evaluation.reference import Expected, sequence_outputs
from optimizer.evaluation.verdicts import Gate
from optimizer.runtime import Feed
from optimizer.runtime.batching import batch_size, rebatch
from optimizer.runtime.generation import MASK
from optimizer.runtime.preprocess import Batch, token_mask

_SEARCH_BYTES = 2**29
# Squared error at the outputs is steady enough to rank layers on this few.
_RANKING_SAMPLES, _RANKING_TEXTS, _RANKING_TOKENS = 8, 2, 128
_CHECKED_SAMPLES = 16
# Below this `sensitivity.error`, the default check looks no further.
_HARMLESS_ERROR = 0.04
# The share of the compute that it may leave in float, by how the default gates end, and of the error that must go.
_MAX_FLOAT_IF_FAILING, _MAX_FLOAT_IF_PASSING, _MIN_ERROR_REMOVED = 0.3, 0.04, 0.3
_LAYERS_SHOWN = 15


class _BudgetTrial(NamedTuple):
    float_share: float
    gates: list[Gate]


def read_batches(context: Context[Any], role: str, samples: float = math.inf) -> list[Batch]:
    """Return the first batches of the data set in this role, up to about `samples` or `_SEARCH_BYTES`."""
    batches, size = [], 0
    for batch in context.data[role].batches(context.inputs["model"].inputs):
        batches.append(batch)
        samples -= batch_size(batch.feed)
        if (size := size + sum(array.nbytes for array in batch.feed.values())) > _SEARCH_BYTES or samples <= 0:
            break
    return batches


class _BudgetEvaluator:
    """Compares quantised models with the float one on some batches."""

    def __init__(self, exact: Session, batches: Sequence[Batch], budget: Budget, context: Context[Any]) -> None:
        self._batches, self._budget, self._model = batches, budget, context.inputs["model"].model
        expected = [
            Expected(wanted, batch_size(batch.feed), batch.labels, batch.extras | token_mask(batch.feed), batch.feed)
            for wanted, batch in zip(self._run(exact), batches, strict=True)
        ]
        task = context.inputs["task"].processor.task if "task" in context.inputs else None
        by_token = sequence_outputs(self._model.outputs)
        self._evaluator = Evaluator(lambda: expected, budget.request(task), sequences=by_token)

    def _run(self, session: Session) -> Iterator[Feed]:
        run = self._model.batched_runner(self._model.model_runner(session))
        return (run(batch.feed) for batch in self._batches)

    def gates(self, session: Session) -> list[Gate]:
        return self._budget.gates(self._evaluator.evaluate(self._run(session)))


def _ranking_texts(feeds: Sequence[Feed]) -> Feed:
    """Return a few texts for a model that generates, or one long one, since each token is a sample of its own."""
    if MASK not in feeds[0]:
        return {name: array[:_RANKING_TEXTS] for name, array in feeds[0].items()}
    feed = max(feeds, key=lambda feed: int(feed[MASK].sum(axis=1).max()))
    lengths = feed[MASK].sum(axis=1)
    rows = (-lengths).argsort(kind="stable")[: -(-_RANKING_TOKENS // max(int(lengths.max()), 1))]
    return {name: array[rows] for name, array in feed.items()}


def ranking_feeds(batches: Sequence[Batch], model: ir.Model, context: Context[Any]) -> list[Feed]:
    """Return the few feeds, spread over `batches`, on which layers are ranked."""
    described = context.inputs["model"].model
    wanted = -(-_RANKING_SAMPLES // batch_size(batches[0].feed))
    spread = [batch.feed for batch in batches[:: max(len(batches) // wanted, 1)][:wanted]]
    if described.generation:
        spread = [_ranking_texts([batch.feed for batch in batches])]
    return list(islice(described.calibration_feeds(spread, lambda: Session(model)), wanted))


def meet_budget(
    quantizer: LayerCompressor,
    budget: Budget,
    context: Context[Any],
    *,
    device: str,
    seconds: float,
    max_float: float,
    spared: str = "moved to float",
) -> list[str] | None:
    """Return the layers to leave in float, or None if no choice meets the budget. `context.missed` then says why."""
    start = time.monotonic()
    batches = read_batches(context, "tuning")
    judge = _BudgetEvaluator(Session(quantizer.model, device), batches, budget, context)
    total = sum(quantizer.costs.values())
    trials: list[_BudgetTrial] = []

    def meets(in_float: Sequence[str]) -> bool:
        gates = judge.gates(quantizer.session([name for name in quantizer.chosen if name not in in_float], device))
        trials.append(_BudgetTrial(search.cost(in_float) / total, gates))
        return all(gate.passed for gate in gates)

    search = BudgetSearch(meets, quantizer.costs, allowance=max_float * total, deadline=start + seconds)
    if not search.attempt([]) and not search.timed_out:
        feeds = ranking_feeds(batches, quantizer.model, context)
        errors = sensitivity.measure(quantizer, feeds, device, start + seconds / 2, rough=True)
        context.notes["sensitivity"] = errors
        search.run(errors, len(quantizer.chosen))
    context.notes["search"] = [{"float_share": share, "gates": [g.to_json() for g in gates]} for share, gates in trials]
    if search.best is None:
        share, gates = min(trials, key=lambda t: sum(abs(g.value - g.threshold) for g in t.gates if not g.passed))
        reached = ", ".join(f"{g.name} {g.value:.5g} ({g.bound} {g.threshold:.5g})" for g in gates if not g.passed)
        margin = "" if budget.lenient else " and a margin for sampling error"
        count = sum(batch_size(batch.feed) for batch in batches)
        best = f"The best reached on {count} samples, with {share:.0%} of the compute {spared}{margin}, is"
        if search.timed_out:
            # A host that is less busy may get further.
            context.reusable = False
            context.missed = f"the search ran out of time after {seconds:g} s. {best} {reached}. Raise `time_limit`."
        else:
            way_out = "Loosen the budget, give more tuning data, or use `fp16`"
            context.missed = f"the budget cannot be met. {best} {reached}. {way_out}."
        return None
    if search.timed_out:
        context.warnings.append(f"the search reached its `time_limit`, and less compute {spared} might meet the budget")
    return search.best


def check(quantizer: LayerCompressor, context: Context[Any], device: str) -> dict[str, str]:
    """Return the layers that cause most of the error, each with a reason, if that is large on calibration samples."""
    batches = read_batches(context, "check", _CHECKED_SAMPLES)
    ranking = ranking_feeds(batches, quantizer.model, context)
    exact, whole = Session(quantizer.model, device, packed=False), quantizer.session(quantizer.chosen, device)
    context.notes["error"] = error = fmean(sensitivity.error(whole.run(feed), exact.run(feed)) for feed in ranking)
    if error < _HARMLESS_ERROR:
        return {}
    judge = _BudgetEvaluator(exact, batches, Budget(within=0.01, lenient=True), context)
    fails = not all(gate.passed for gate in judge.gates(whole))
    errors = sensitivity.measure(quantizer, ranking, device, rough=True)
    most = _MAX_FLOAT_IF_FAILING if fails else _MAX_FLOAT_IF_PASSING
    in_float = sensitivity.harmful_layers(errors, quantizer.costs, most)
    shares = {name: errors[name] / sum(errors.values()) for name in in_float[: len(quantizer.chosen) - 1]}
    if sum(shares.values()) < _MIN_ERROR_REMOVED:
        return {}
    context.warnings.append(
        f"{len(shares)} of {len(errors)} layers stay in float, since they cause {sum(shares.values()):.0%} of the "
        f"error on calibration samples: {', '.join(list(shares)[:3])}{' and more' if len(shares) > 3 else ''}"
    )
    return {n: f"quantised, it causes {share:.0%} of the error on calibration samples" for n, share in shares.items()}


def measure_costs(model: ir.Model, context: Context[Any], role: str) -> dict[str, int]:
    """Return each layer's compute, as observed on a few samples of the data set in this role."""
    inputs = context.inputs["model"].inputs
    batches = read_batches(context, role, _CHECKED_SAMPLES)
    return cost.measure_macs(model, (feed for batch in batches for feed, _ in rebatch(batch.feed, inputs)))


def rank_layers(quantizer: LayerCompressor, context: Context[Any], excluded: Sequence[str]) -> list[str]:
    """Return a table of the layers by their share of the error, and recipe lines that remove most of it."""
    chosen = ranking_feeds(read_batches(context, "diagnosis"), quantizer.model, context)
    errors = sensitivity.measure(quantizer, chosen)
    costs = quantizer.costs
    error, compute = sum(errors.values()), sum(costs.values())
    if not error:
        return ["No INT8 layer changes the outputs."]
    lines = ["  Error  Compute  Layer (each quantised alone)"]
    worst = sorted(errors, key=lambda name: -errors[name])
    lines += [f"{errors[name] / error:7.1%} {costs[name] / compute:8.1%}  {name}" for name in worst[:_LAYERS_SHOWN]]
    in_float = sensitivity.harmful_layers(errors, costs) or worst[:1]
    removed, spent = sum(errors[n] for n in in_float) / error, sum(costs[n] for n in in_float) / compute
    return [
        *lines,
        "",
        f"This removes about {removed:.0%} of the squared error, and leaves {spent:.1%} more of the compute in float:",
        "",
        "  - int8:",
        f"      exclude: {json.dumps([*excluded, *in_float], ensure_ascii=False)}",
        "",
        "Or let it search: `int8: {budget: {agreement: {min: 0.99}}}` takes any parity metric.",
    ]
