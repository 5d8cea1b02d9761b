"""`int8`: scales from the statistics and Q/DQ for the target, with an optional search to meet an accuracy budget."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from calibration.precisions import FP16, INT8
from calibration.quantize.schemes import SCHEMES
from optimizer.api import MODEL, Context, InputPath, Names, Setting, Share, Uses
from optimizer.backends.layers import typical_shapes
from optimizer.core.options import AnyCase
from optimizer.runtime import InputError
from optimizer.runtime.files import read_text
from passes import budget_search
from passes.budget_search import SearchFacts, SearchOptions
from passes.calibrate import StatisticsDescription, load_statistics
from passes.fp16 import check_patterns, describe_overflows

if TYPE_CHECKING:
    import onnx_ir as ir

    from calibration.quantize.int8 import Quantizer

# Below this share of the quantised tensors, a calibration cache is for some other model.
_MIN_COVERAGE = 0.5
# The report draws this many tensors: those that lose most to their grids.
_REPORTED_HISTOGRAMS = 12


class Int8Options(SearchOptions):
    method: Annotated[Literal["mse", "minmax", "percentile", "entropy"], AnyCase] = "mse"
    """How an activation's range is chosen."""
    percentile: float = Field(99.99, gt=50, le=100)
    """For `method: percentile`."""
    equalize: bool = True
    """Even out activation channels and move the difference into the weights."""
    bias_correction: bool = True
    """Cancel the mean error that rounding the weights causes."""
    rounding: Annotated[Literal["compensated", "nearest"], AnyCase] = "compensated"
    """`compensated` lets correlated inputs make up for each weight's rounding error."""
    mode: Annotated[Literal["auto", "static", "dynamic"], AnyCase] = "auto"
    """`dynamic` finds a range for each row of a MatMul's input as it runs. `auto` does so on a CPU where it varies."""
    weight_bits: Literal[7, 8] | None = None
    """8 saturates on a CPU without VNNI. The default is as near to 8 as is safe on a CPU, and 8 on GPUs."""
    include: Names = ()
    """Operators, node names or wildcards to quantise although the target's rules would not."""
    exclude: Names = ()
    """Operators, node names or wildcards to leave in float."""
    autotune: bool = False
    """CPUs: time the layers in both precisions, and leave in float those that gain nothing. On a GPU, `build` does."""
    check: bool = True
    """Without a budget: try the model on calibration samples, and if it fails, leave its worst few layers in float."""
    max_float: Share = 1.0
    """The largest share of compute that the search may move to float."""
    scales: InputPath | None = None
    """A TensorRT calibration cache whose scales replace the measured ones."""
    write_cache: bool = False
    """Publish a TensorRT calibration cache, and the FP32 model that it is for, beside the engine."""
    allow_random: bool = False
    """Accept statistics of random data, which say little about real data."""

    @model_validator(mode="after")
    def _check_autotune(self) -> Self:
        if self.autotune and (given := next((key for key in ("include", "write_cache") if getattr(self, key)), None)):
            raise ValueError(
                f"`{given}` does not go with `autotune`, which may leave every layer in float. Remove one."
            )
        return self


def prepare(options: Int8Options, setting: Setting) -> Uses:
    assert setting.target is not None
    calibration = setting.data.get(budget_search.statistics_data(setting))
    if calibration is not None and calibration.synthetic and not options.allow_random:
        raise InputError("scales from random data do not fit real data. Use real data, or set `allow_random: true`.")
    if options.mode == "dynamic" and not SCHEMES[setting.target.definition.scheme].dynamic:
        raise InputError(f"{setting.target.backend} has no dynamic INT8. Use `mode: auto`.")
    needs_statistics = options.write_cache or not options.scales
    uses = budget_search.prepare(options, setting, checks=options.check and not (options.scales or options.include))
    uses = replace(uses, takes=("statistics",) if needs_statistics else ())
    if not options.autotune or setting.target.definition.gpu:
        return uses
    timing = setting.engine_uses(timing=budget_search.statistics_data(setting) or setting.judged_data)
    return replace(
        uses,
        data={**uses.data, **timing.data},
        tools=[*uses.tools, *timing.tools],
        device=timing.device,
        takes=(*uses.takes, *{"profiles"} & setting.upstream.keys()),
        alone=True,
        require=setting.target.require,
    )


def _check_scales_coverage(model: ir.Model, imported: Mapping[str, float], context: Context[SearchFacts]) -> None:
    from calibration.graphs import layers
    from calibration.quantize import placement

    wanted = placement.place(model, SCHEMES[context.facts.scheme], layers.find_layers(model)).axes
    missing = [name for name in wanted if name not in imported]
    context.notes["scales_coverage"] = coverage = 1 - len(missing) / max(len(wanted), 1)
    if not missing:
        return
    found = f"`scales` covers {len(wanted) - len(missing)} of {len(wanted)} quantised tensors, and not {missing[0]}"
    if coverage < _MIN_COVERAGE:
        raise InputError(f"{found}. It is for another model or export; `simplify` can also rename tensors.")
    if "statistics" not in context.inputs:
        raise InputError(f"{found}. Put `calibrate` before this entry to measure the rest.")
    context.warnings.append(f"{found}; the rest are measured")


def _make_quantizer(options: Int8Options, context: Context[SearchFacts]) -> Quantizer:
    from calibration.quantize import trt_cache
    from calibration.quantize.int8 import Int8Settings, Quantizer
    from calibration.rewrites import widen

    model = widen.in_fp32(context.load_model())
    scheme = SCHEMES[context.facts.scheme]
    check_patterns(model, "include", options.include)
    check_patterns(model, "exclude", options.exclude)
    imported = trt_cache.parse(read_text(options.scales), options.scales.name) if options.scales else {}
    if options.scales:
        _check_scales_coverage(model, imported, context)
    if options.weight_bits:
        weights = replace(scheme.weights, reduced_range=options.weight_bits < INT8.bits, in_pairs=False)
        scheme = replace(scheme, weights=weights)
    settings = Int8Settings(
        method=options.method,
        percentile=options.percentile,
        # Imported scales are those of the tensors as they are.
        equalize=options.equalize and not options.scales,
        correct_bias=options.bias_correction,
        compensate=options.rounding == "compensated",
        mode=options.mode,
        include=options.include,
        exclude=options.exclude,
        ranges=imported,
    )
    if "statistics" in context.inputs:
        statistics = load_statistics(context)
    else:
        statistics = trt_cache.as_statistics(model, imported, typical_shapes(model, []))
    return Quantizer(model, statistics, scheme, settings)


def _attach_cache(options: Int8Options, quantizer: Quantizer, context: Context[SearchFacts]) -> None:
    from calibration.graphs import graph
    from calibration.quantize import trt_cache

    model, folder = context.load_model(), context.output("model") / "attachments"
    folder.mkdir()
    peaks = trt_cache.thresholds(model, quantizer.statistics, options.method, options.percentile)
    (folder / "calibration.cache").write_text(trt_cache.render(peaks), encoding="utf-8", newline="\n")
    graph.save(model, folder / f"calibration.{MODEL}", single_file=True)


def _choose_layers(options: Int8Options, quantizer: Quantizer, context: Context[SearchFacts]) -> bool:
    """Leave in float the layers that gain no speed, and those that cost accuracy. False if a budget is missed."""
    from passes.autotune import Autotuner

    tuner = Autotuner(quantizer, context) if "timing" in context.data and quantizer.chosen else None
    if tuner:
        quantizer.leave_in_float(tuner.slower_layers())
    if not quantizer.chosen:
        return True
    if (harmful := budget_search.choose_float_layers(options, quantizer, context, options.max_float)) is None:
        return False
    quantizer.leave_in_float(harmful)
    if tuner and harmful:
        quantizer.leave_in_float(tuner.slower_layers())
    return True


def run(options: Int8Options, context: Context[SearchFacts]) -> None:
    from calibration.graphs import graph, precision
    from optimizer.pipeline import search

    budget_search.require_graph(context)
    if precision.is_quantized(context.load_model()):
        context.warnings.append("the model is quantised already, and keeps its own scales")
        context.unchanged["model"] = "model"
        return
    quantizer = _make_quantizer(options, context)
    if not quantizer.chosen and "timing" not in context.data:
        why = "; ".join(f"{name}: {reason}" for name, reason in list(quantizer.kept_in_float.items())[:5])
        why = why or "it has no Conv, Gemm or MatMul"
        raise InputError(f"no layer of the model can be INT8 ({why}). Use `include`, or remove this entry.")
    if not _choose_layers(options, quantizer, context):
        return
    chosen, reasons = quantizer.chosen, quantizer.kept_in_float
    if not chosen and "timing" in context.data:
        # What the check has said of some layers no longer holds.
        context.warnings.clear()
        context.unchanged["model"] = "model"
        context.notes["remark"] = "INT8 is no faster here, so the model stays in float. A written `int8` forces it"
        return
    model, kept = quantizer.finish(chosen)
    role = next(iter(context.data), None)
    costs = search.measure_costs(quantizer.model, context, role) if role and not graph.has_static_flow(model) else {}
    context.give_model(model, precision=INT8.name, reasons=kept | reasons, costs=costs)
    context.notes |= {
        "ranges": sorted(quantizer.histograms(chosen), key=lambda tensor: -tensor["noise"])[:_REPORTED_HISTOGRAMS],
        "layers": len(chosen),
        "dynamic": [name for name in chosen if name in quantizer.dynamic],
        "kept_in_float": reasons,
        "kept_in_fp32": kept,
    }
    if "statistics" in context.inputs and StatisticsDescription(**context.inputs["statistics"].meta).random:
        context.warnings.append("calibrated on random data")
    if options.write_cache:
        _attach_cache(options, quantizer, context)


def diagnose(options: Int8Options, context: Context[SearchFacts]) -> list[str]:
    from optimizer.pipeline import search

    quantizer = _make_quantizer(options, context)
    lines = search.rank_layers(quantizer, context, options.exclude)
    if quantizer.scheme.float_format == FP16:
        lines += ["", describe_overflows(context, ())[0]]
    return lines


PASS = replace(
    budget_search.search_pass(Int8Options, run, prepare), takes=("model",), may_take=("statistics",), diagnose=diagnose
)
