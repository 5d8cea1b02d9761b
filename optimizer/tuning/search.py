"""Tries quantised models on tuning data: to meet an accuracy budget, and to say which layers lose the accuracy."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from calibration.graphs.session import Session
from calibration.quantize.int8 import Quantizer
from calibration.search import sensitivity
from calibration.search.budget import Search
from optimizer.api import Context
from optimizer.data import Batch
from optimizer.metrics.evaluation import Evaluator
from optimizer.metrics.margins import Budget
from optimizer.metrics.reference import Expected, padding_extras, sequences
from optimizer.metrics.verdicts import Gate
from optimizer.tensors import feeds
from optimizer.tensors.arrays import Feed
from optimizer.tensors.signature import Signature

_SEARCH_BYTES = 2**29
# Squared error at the outputs is steady enough to rank layers on this few.
_RANKING_SAMPLES = 16
_SHOWN = 15


class _Trial(NamedTuple):
    float_share: float
    gates: list[Gate]


def _read(context: Context[Any], role: str) -> list[Batch]:
    batches, size = [], 0
    for batch in context.data[role].batches(context.inputs["model"].inputs):
        batches.append(batch)
        if (size := size + sum(array.nbytes for array in batch.feed.values())) > _SEARCH_BYTES:
            break
    return batches


def _ranking_feeds(batches: Sequence[Batch], inputs: Signature) -> list[Feed]:
    wanted = -(-_RANKING_SAMPLES // feeds.batch_size(batches[0].feed))
    spread = islice(batches[:: max(len(batches) // wanted, 1)], wanted)
    return [next(feeds.rebatch(batch.feed, inputs))[0] for batch in spread]


def meet_budget(
    quantizer: Quantizer,
    budget: Budget,
    context: Context[Any],
    *,
    device: str,
    seconds: float,
    max_float: float,
) -> list[str] | None:
    """The layers to leave in float. None if no choice meets the budget, and `context.missed` then says why."""
    start = time.monotonic()
    inputs = context.inputs["model"].inputs
    batches = _read(context, "tuning")
    sizes = [feeds.batch_size(batch.feed) for batch in batches]

    def outputs(session: Session) -> list[Feed]:
        return [feeds.run_fitted(session.run, batch.feed, inputs) for batch in batches]

    reference = outputs(Session(quantizer.model, device))
    expected = [
        Expected(wanted, size, batch.labels, batch.extras | padding_extras(batch.feed), batch.feed)
        for wanted, size, batch in zip(reference, sizes, batches, strict=True)
    ]
    by_token = sequences(context.inputs["model"].model.outputs)
    task = context.inputs["task"].processor.task
    evaluator = Evaluator(lambda: expected, budget.request(task), sequences=by_token)
    total = sum(quantizer.costs.values())
    trials: list[_Trial] = []

    def meets(in_float: Sequence[str]) -> bool:
        results = outputs(quantizer.session([name for name in quantizer.chosen if name not in in_float], device))
        gates = budget.gates(evaluator.evaluate(results))
        trials.append(_Trial(search.cost(in_float) / total, gates))
        return all(gate.passed for gate in gates)

    search = Search(meets, quantizer.costs, allowance=max_float * total, deadline=start + seconds)
    if not search.attempt([]) and not search.timed_out:
        errors = sensitivity.measure(quantizer, _ranking_feeds(batches, inputs), device, start + seconds / 2)
        context.notes["sensitivity"] = errors
        search.run(errors, len(quantizer.chosen))
    context.notes["search"] = [{"float_share": share, "gates": [g.to_json() for g in gates]} for share, gates in trials]
    if search.best is None:
        share, gates = min(trials, key=lambda t: sum(abs(g.value - g.threshold) for g in t.gates if not g.passed))
        reached = ", ".join(f"{g.name} {g.value:.5g} ({g.bound} {g.threshold:.5g})" for g in gates if not g.passed)
        margin = "" if budget.lenient else " and a margin for sampling error"
        best = f"The best reached on {sum(sizes)} samples, with {share:.0%} of the compute moved to float{margin}, is"
        if search.timed_out:
            # A host that is less busy may get further.
            context.reusable = False
            context.missed = f"the search ran out of time after {seconds:g} s. {best} {reached}. Raise `time_limit`."
        else:
            way_out = "Loosen the budget, give more tuning data, or use `fp16`"
            context.missed = f"the budget cannot be met. {best} {reached}. {way_out}."
        return None
    if search.timed_out:
        context.warnings.append(
            "the search reached its `time_limit`, and less compute in float might have met the budget"
        )
    return search.best


def rank_layers(quantizer: Quantizer, context: Context[Any], excluded: Sequence[str]) -> list[str]:
    """The layers by their share of the error, and recipe lines that remove most of it."""
    chosen = _ranking_feeds(_read(context, "diagnosis"), context.inputs["model"].inputs)
    errors = sensitivity.measure(quantizer, chosen)
    costs = quantizer.costs
    error, compute = sum(errors.values()), sum(costs.values())
    if not error:
        return ["No INT8 layer changes the outputs."]
    lines = ["  Error  Compute  Layer (each quantised alone)"]
    worst = sorted(errors, key=lambda name: -errors[name])
    lines += [f"{errors[name] / error:7.1%} {costs[name] / compute:8.1%}  {name}" for name in worst[:_SHOWN]]
    in_float: list[str] = []
    for name in sensitivity.ranked(errors, costs):
        harmful = errors[name] / error >= min(costs[name] / compute, 0.5) and errors[name] >= 0.01 * error
        if harmful and sum(errors[n] for n in in_float) < 0.8 * error:
            in_float.append(name)
    in_float = in_float or worst[:1]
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
