"""What the passes that can search for an accuracy budget share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import Field

from optimizer.api import Context, ModelDescription, Options, Pass, Setting, Share, Traits, Uses
from optimizer.core.options import AnyCase
from optimizer.core.options.usercode import Function, named_in, uncached
from optimizer.evaluation.metrics import Metrics
from optimizer.pipeline import devices
from optimizer.runtime import InputError
from passes.calibrate import CalibrateOptions
from passes.fp16 import check_patterns

if TYPE_CHECKING:
    import onnx_ir as ir

    from calibration.search.sensitivity import LayerCompressor


class SearchOptions(Options):
    budget: Metrics | None = None
    """Parity metrics to meet, by sparing as little of the compute as will do."""
    within: Share | None = None
    """A budget too: the gates of a `parity` with this `within`."""
    margin: Annotated[Literal["cautious", "lenient"], AnyCase] = "cautious"
    """Whether a budget must be met in spite of sampling error, or only not be missed by more than that."""
    postprocess: Function | None = None
    """`file.py:function`, applied to the outputs before the budget is judged, as in `parity`."""
    time_limit: float = Field(600, gt=0)
    """Seconds for the search. It then takes the best that has met the budget."""
    data: str | None = None
    """The data set to search on. The default is `tuning`, or else `calibration`."""

    @property
    def searches(self) -> bool:
        return self.budget is not None or self.within is not None


OwnOptions = TypeVar("OwnOptions", bound=SearchOptions)


@dataclass(frozen=True)
class SearchFacts:
    # A key of `SCHEMES`.
    scheme: str
    # Where the search for a budget runs.
    device: str = "cpu"


def traits(options: SearchOptions) -> Traits:
    return Traits(reads_tensors=bool(options.postprocess or (options.budget and options.budget.reads_tensors())))


def statistics_data(setting: Setting) -> str:
    """Return the name of the data set that an earlier `calibrate` reads, or an empty text."""
    return options.data if isinstance(options := setting.upstream.get("statistics"), CalibrateOptions) else ""


def real_calibration_data(setting: Setting) -> str | None:
    """Return the name of the data set that `calibrate` reads, unless that is random."""
    name = statistics_data(setting)
    return name if name in setting.data and not setting.data[name].synthetic else None


def prepare(options: SearchOptions, setting: Setting, *, checks: bool = False) -> Uses:
    """Return what the search uses. Without a budget, a step that `checks` itself gets calibration data as "check"."""
    if setting.target and not setting.target.definition.reads_onnx:
        raise InputError(f"{setting.target.backend} has no INT8, FP8 or INT4. Use `fp16`, or another `target` here.")
    scheme = setting.target.definition.scheme if setting.target else "cpu"
    if not options.searches:
        name = real_calibration_data(setting) if checks else None
        data, tools = ({"check": name}, ["onnxruntime"]) if name else ({}, [])
        return Uses(data=data, tools=tools, facts=SearchFacts(scheme))
    name = setting.data_set(options.data or setting.tuning_data or "calibration")
    if name in setting.gated_data:
        raise InputError(f"the budget would be tuned on `{name}`, which a gate reads. Add a data set named `tuning`.")
    if options.budget:
        options.budget.check_data(setting.data[name])
    # A CPU's model is tried on the very kernels that will run it.
    device = devices.resolve("auto" if setting.target and setting.target.definition.gpu else "cpu", setting)
    return Uses(
        data={"tuning": name},
        implied=setting.task_step(),
        tools=["onnxruntime"],
        device=device.name,
        facts=SearchFacts(scheme, device.kind),
        local=bool(named_in(options)),
    )


def check(options: SearchOptions, model: Mapping[str, Any], data: object) -> None:
    if options.budget and not options.postprocess:
        options.budget.check_outputs(ModelDescription.model_validate(model).output_names)


def search_for_budget(
    options: SearchOptions, lowering: LayerCompressor, context: Context[SearchFacts], how: str, max_share: float = 1
) -> list[str] | None:
    """Return the layers to spare for the budget, within `max_share` of the compute, or None if it is missed."""
    from optimizer.evaluation.margins import Budget
    from optimizer.pipeline import search

    context.reusable = not uncached(options)
    budget = Budget(options.budget, options.within, options.postprocess, lenient=options.margin == "lenient")
    return search.meet_budget(
        lowering,
        budget,
        context,
        device=context.facts.device,
        seconds=options.time_limit,
        max_float=max_share,
        spared=how,
    )


def choose_float_layers(
    options: SearchOptions, lowering: LayerCompressor, context: Context[SearchFacts], max_share: float
) -> dict[str, str] | None:
    """Return the layers that the budget, or else the check, leaves in float, with why. None for a missed budget."""
    from optimizer.pipeline import search

    if not options.searches:
        return search.check(lowering, context, context.facts.device) if "check" in context.data else {}
    found = search_for_budget(options, lowering, context, "moved to float", max_share)
    return None if found is None else dict.fromkeys(found, "left in float to meet the budget")


def require_graph(context: Context[Any]) -> None:
    if why := context.inputs["model"].model.opaque:
        raise InputError(f"this works on the ONNX graph, and there is none: {why}.")


def load_float_model(context: Context[Any], exclude: Iterable[str]) -> ir.Model:
    """Return the step's model in FP32. Refuse one that is quantised, or `exclude` patterns that match nothing."""
    from calibration.graphs import precision
    from calibration.rewrites import widen

    require_graph(context)
    model = widen.in_fp32(context.load_model())
    if precision.is_quantized(model):
        raise InputError("the model is quantised already. Start from the FP32 model, or remove this entry.")
    check_patterns(model, "exclude", exclude)
    return model


def search_pass(
    options: type[OwnOptions],
    run: Callable[[OwnOptions, Context[SearchFacts]], None],
    prepare: Callable[[OwnOptions, Setting], Uses],
) -> Pass[OwnOptions]:
    """Return the `Pass` of a quantiser, which makes a model for each target from the model and its statistics."""
    return Pass(
        options,
        run,
        takes=("model", "statistics"),
        gives=("model",),
        tools=("onnx", "onnx-ir", "numpy"),
        per_target=True,
        prepare=prepare,
        traits=traits,
        check=check,
        unkeyed=("data",),
        keeps_statistics=True,
    )
