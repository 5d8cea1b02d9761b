"""`int4`: weights in 4 bits, by blocks, with 8 for the layers that need them and for embedding tables."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

from calibration.precisions import INT4
from calibration.quantize.schemes import SCHEMES
from optimizer.api import Context, Names, Setting, Share, Uses
from optimizer.core.options import AnyCase
from optimizer.runtime import InputError
from passes import budget_search
from passes.budget_search import SearchFacts, SearchOptions
from passes.calibrate import load_statistics

if TYPE_CHECKING:
    from calibration.quantize.blocks import BlockQuantizer
    from calibration.search.sensitivity import GroupedLayers


class Int4Options(SearchOptions):
    block_size: Literal[32, 64, 128] | None = None
    """4-bit weights that share a scale: by default 32 on a CPU and 64 on a GPU. Halved until it divides a row."""
    zero_points: bool = True
    """CPUs: give each block a zero point too. That is more exact, and a little slower. GPUs have none."""
    scaling: bool = True
    """Give the weights of strong inputs a finer grid, as AWQ does."""
    rounding: Annotated[Literal["compensated", "nearest"], AnyCase] = "compensated"
    """`compensated` lets correlated inputs make up for each weight's rounding error."""
    max_8_bit: Share | None = None
    """The largest share of the weights that may get 8 bits. The default is 10%, or with a budget, all."""
    purpose: Annotated[Literal["latency", "size"], AnyCase] = "size"
    """With `latency`, it gives no model unless the model generates, since no other is faster for it."""
    exclude: Names = ()
    """Operators, node names or wildcards to leave in float."""


def prepare(options: Int4Options, setting: Setting) -> Uses:
    assert setting.target is not None
    if not SCHEMES[setting.target.definition.scheme].blocks:
        raise InputError(f"{setting.target.backend} has no kernels for weights in blocks. Use `int8`.")
    if budget_search.real_calibration_data(setting) is None:
        raise InputError("rounding that is fitted to random data does not fit real data. Calibrate on real data.")
    return budget_search.prepare(options, setting, checks=options.max_8_bit != 0)


def _choose_8_bit_layers(
    options: Int4Options, quantizer: BlockQuantizer, context: Context[SearchFacts]
) -> list[str] | None:
    """Return them, or None for a missed budget. Layers that read one tensor go together, so one kernel can run them."""
    from calibration.search.sensitivity import GroupedLayers

    readers = defaultdict(list)
    for name in quantizer.chosen:
        readers[quantizer.layers[name].input].append(name)
    groups, share = GroupedLayers(quantizer, readers.values()), options.max_8_bit
    if options.searches:
        found = budget_search.search_for_budget(options, groups, context, "in 8 bits", 1 if share is None else share)
    else:
        found = _find_sensitive_groups(quantizer, groups, share or 0.1, context) if "check" in context.data else []
    return None if found is None else [layer for name in found for layer in groups.members[name]]


def _find_sensitive_groups(
    quantizer: BlockQuantizer, groups: GroupedLayers, share: float, context: Context[SearchFacts]
) -> list[str]:
    from calibration.search import sensitivity
    from optimizer.pipeline import search

    feeds = search.ranking_feeds(search.read_batches(context, "check", 8), quantizer.model, context)
    errors = sensitivity.measure(groups, feeds, rough=True)
    sizes = {name: sum(quantizer.layers[each].weight.size for each in group) for name, group in groups.members.items()}
    found, room, mean = list[str](), share * sum(sizes.values()), sum(errors.values()) / sum(sizes.values())
    for name in sensitivity.rank_layers(errors, sizes):
        if sizes[name] <= room and errors[name] > mean * sizes[name]:
            found.append(name)
            room -= sizes[name]
    return found


def run(options: Int4Options, context: Context[SearchFacts]) -> None:
    from calibration.quantize.blocks import BlockQuantizer, BlockSettings

    if options.purpose == "latency" and not context.inputs["model"].model.generation:
        context.missed = "INT4 is faster only for a model that generates."
        return
    model = budget_search.load_float_model(context, options.exclude)
    scheme = SCHEMES[context.facts.scheme]
    scheme = replace(scheme, block_zero_points=scheme.block_zero_points and options.zero_points)
    block = options.block_size or scheme.block_size
    settings = BlockSettings(block, options.scaling, options.rounding == "compensated", options.exclude)
    quantizer = BlockQuantizer(model, load_statistics(context), scheme, settings)
    if not quantizer.chosen:
        why = next(iter(quantizer.kept_in_float.values()), "it has no Gemm or MatMul")
        context.missed = f"no layer of the model can be INT4 ({why}). Use `int8`."
        return
    if (wider := _choose_8_bit_layers(options, quantizer, context)) is None:
        return
    model, kept = quantizer.finish([name for name in quantizer.chosen if name not in wider])
    reasons = quantizer.kept_in_float | dict.fromkeys(wider, "in 4 bits it causes much of the error")
    context.give_model(model, precision=INT4.name, reasons=kept | reasons)
    context.notes |= {"layers": len(quantizer.chosen), "in_8_bits": wider, "kept_in_float": quantizer.kept_in_float}


PASS = budget_search.search_pass(Int4Options, run, prepare)
