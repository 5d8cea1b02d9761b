"""`fp8`: E4M3 Q/DQ for TensorRT 10 and later, or for ONNX Runtime's CPU provider, which computes it exactly."""

from calibration.precisions import FP8
from calibration.quantize.schemes import SCHEMES
from optimizer.api import Context, Names, Setting, Share, Uses
from optimizer.runtime import InputError
from passes import budget_search
from passes.budget_search import SearchFacts, SearchOptions
from passes.calibrate import load_statistics


class Fp8Options(SearchOptions):
    attention: bool = True
    """Quantise attention's two products too."""
    exclude: Names = ()
    """Operators, node names or wildcards to leave in float."""
    check: bool = True
    """Without a budget: try the model on calibration samples, and if it fails, leave its worst few layers in float."""
    max_float: Share = 1.0
    """The largest share of compute that the search may move to float."""


def prepare(options: Fp8Options, setting: Setting) -> Uses:
    assert setting.target is not None
    if setting.target.definition.fp8 != "simulated" and (why := setting.target.lacks_fp8):
        raise InputError(f"{why}. Use `int8`, or judge FP8's accuracy alone on `onnxruntime-cpu`.")
    if budget_search.real_calibration_data(setting) is None:
        raise InputError("scales from random data do not fit real data. Calibrate on real data.")
    return budget_search.prepare(options, setting, checks=options.check)


def run(options: Fp8Options, context: Context[SearchFacts]) -> None:
    from calibration.quantize.fp8 import Fp8Quantizer

    model = budget_search.load_float_model(context, options.exclude)
    statistics = load_statistics(context)
    float_format = SCHEMES[context.facts.scheme].float_format
    quantizer = Fp8Quantizer(model, statistics, float_format, options.exclude, attention=options.attention)
    if not quantizer.chosen:
        why = next(iter(quantizer.kept_in_float.values()), "it has no Conv, Gemm or MatMul")
        context.missed = f"no layer of the model can be FP8 ({why}). Use `int8`."
        return
    if (in_float := budget_search.choose_float_layers(options, quantizer, context, options.max_float)) is None:
        return
    chosen = [name for name in quantizer.chosen if name not in in_float]
    model, kept = quantizer.finish(chosen)
    reasons = quantizer.kept_in_float | in_float
    context.give_model(model, precision=FP8.name, reasons=kept | reasons)
    context.notes |= {"layers": len(chosen), "kept_in_float": reasons, "kept_in_fp32": kept}


PASS = budget_search.search_pass(Fp8Options, run, prepare)
