"""`prune`: 2:4 sparsity, or fewer channels, with the remaining weights solved again from the statistics."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from optimizer.api import Context, Names, Setting, Share, Uses
from optimizer.core.options import AnyCase
from optimizer.core.tensors.description import CHANNELS, SPARSE
from optimizer.runtime import InputError
from passes import budget_search
from passes.budget_search import SearchFacts, SearchOptions
from passes.calibrate import load_statistics

if TYPE_CHECKING:
    from calibration.pruning import Pruner


def _parse_pattern(value: Any) -> Any:
    """Return `2:4` for the number that YAML 1.1 makes of it, as minutes and seconds."""
    return SPARSE if value == 2 * 60 + 4 else value


class PruneOptions(SearchOptions):
    pattern: Annotated[Literal["2:4"], BeforeValidator(_parse_pattern)] | None = None
    """Zero two of every four weights, as TensorRT's sparse kernels need. No other target is faster for it."""
    channels: Annotated[Share, Field(gt=0, lt=1)] | None = None
    """Remove this share of each layer's channels, where the graph allows it."""
    method: Annotated[Literal["compensated", "magnitude"], AnyCase] = "compensated"
    """`magnitude` drops the smallest weights and changes no others. It is there to compare with."""
    exclude: Names = ()
    """Operators, node names or wildcards whose weights, or output channels, stay."""

    @model_validator(mode="after")
    def _check_one_method(self) -> PruneOptions:
        if (self.pattern is None) == (self.channels is None):
            raise ValueError('give either `pattern: "2:4"` or `channels: 25%`. For both, write two entries.')
        return self


def prepare(options: PruneOptions, setting: Setting) -> Uses:
    if budget_search.real_calibration_data(setting) is None:
        raise InputError("weights that are fitted to random data do not fit real data. Calibrate on real data.")
    return budget_search.prepare(options, setting)


def _make_pruner(options: PruneOptions, context: Context[SearchFacts]) -> Pruner:
    from calibration.pruning.channels import ChannelPruner
    from calibration.pruning.sparse import SparsePruner

    before = context.inputs["model"].model
    if before.precision or before.pruned == SPARSE:
        raise InputError(f"this would undo the {before.precision or SPARSE} of an earlier entry. Put it before that.")
    model = budget_search.load_float_model(context, options.exclude)
    statistics = load_statistics(context)
    compensate = options.method == "compensated"
    if options.channels:
        return ChannelPruner(model, statistics, options.exclude, options.channels, compensate=compensate)
    return SparsePruner(model, statistics, options.exclude, compensate=compensate)


def run(options: PruneOptions, context: Context[SearchFacts]) -> None:
    from calibration.graphs import graph

    pruner = _make_pruner(options, context)
    if not pruner.chosen:
        why = "; ".join(f"{name}: {reason}" for name, reason in list(pruner.kept_dense.items())[:3])
        raise InputError(f"no layer of the model can be pruned ({why or 'it has no Conv, Gemm or MatMul'}).")
    spared = budget_search.search_for_budget(options, pruner, context, "left whole") if options.searches else []
    if spared is None:
        return
    chosen = [name for name in pruner.chosen if name not in spared]
    model = pruner.finish(chosen)
    context.give_model(model, pruned=options.pattern or CHANNELS, costs={})
    before, after = (sum(graph.weight_sizes(each).values()) for each in (pruner.model, model))
    kept = pruner.kept_dense | dict.fromkeys(spared, "left whole to meet the budget")
    context.notes |= {"pruned": chosen, "kept_whole": kept, "size": after / before}


PASS = replace(budget_search.search_pass(PruneOptions, run, prepare), per_target=False, keeps_statistics=False)
