"""What the passes that can search for an accuracy budget share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from optimizer.api import Context, ModelDescription, Options, Setting, Share, Traits, Uses
from optimizer.core.options import AnyCase
from optimizer.core.options.usercode import Function, named_in, uncached
from optimizer.evaluation.metrics import Metrics
from optimizer.pipeline import devices
from optimizer.runtime.errors import InputError
from passes.calibrate import CalibrateOptions

if TYPE_CHECKING:
    import onnx_ir as ir

    from calibration.search.sensitivity import Lowering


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


def calibration_data(setting: Setting) -> str | None:
    """The data set that the statistics are of, unless that is random."""
    name = statistics_data(setting)
    return name if name in setting.data and not setting.data[name].synthetic else None


def prepare(options: SearchOptions, setting: Setting, *, checks: bool = False) -> Uses:
    """Without a budget, a step that `checks` itself gets the calibration data as "check"."""
    if setting.target and not setting.target.definition.reads_onnx:
        raise InputError(
            f"{setting.target.backend} has no INT8, FP8 or INT4. Use `fp16`, or give this entry another `target`."
        )
    scheme = setting.target.definition.scheme if setting.target else "cpu"
    if not options.searches:
        name = calibration_data(setting) if checks else None
        return Uses(
            data={"check": name} if name else {}, tools=["onnxruntime"] if name else [], facts=SearchFacts(scheme)
        )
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


def spared(
    options: SearchOptions, lowering: Lowering, context: Context[SearchFacts], how: str, most: float = 1
) -> list[str] | None:
    """The layers to spare for the budget, with `most` of the compute. None if it is missed."""
    from optimizer.evaluation.margins import Budget
    from optimizer.pipeline import search

    context.reusable = not uncached(options)
    budget = Budget(options.budget, options.within, options.postprocess, lenient=options.margin == "lenient")
    return search.meet_budget(
        lowering, budget, context, device=context.facts.device, seconds=options.time_limit, max_float=most, spared=how
    )


def left_in_float(
    options: SearchOptions, lowering: Lowering, context: Context[SearchFacts], most: float
) -> dict[str, str] | None:
    """The layers that the budget, or else the step's own check, spares, with why. None if the budget is missed."""
    from optimizer.pipeline import search

    if not options.searches:
        return search.check(lowering, context, context.facts.device) if "check" in context.data else {}
    found = spared(options, lowering, context, "moved to float", most)
    return None if found is None else dict.fromkeys(found, "left in float to meet the budget")


def require_graph(context: Context[Any]) -> None:
    if why := context.inputs["model"].model.opaque:
        raise InputError(f"this works on the ONNX graph, and there is none: {why}.")


def float_model(context: Context[Any]) -> ir.Model:
    """The step's model in FP32. One that is quantised already is refused."""
    from calibration.graphs import precision
    from calibration.rewrites import widen

    require_graph(context)
    model = widen.in_fp32(context.load_model())
    if precision.is_quantized(model):
        raise InputError("the model is quantised already. Start from the FP32 model, or remove this entry.")
    return model
