"""`parity`: the engine against the original FP32 model, on real data and at each profile's corners.

`run` only stores the engine's outputs, so a changed metric or threshold is judged without running it again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from optimizer.api import SAMPLES, Artifact, Context, Gate, Implied, InputPath, Options, Pass, Setting, Uses, Verdict
from optimizer.errors import InputError
from optimizer.metrics import gates, limits, summary
from optimizer.metrics.evaluation import Evaluation
from optimizer.metrics.limits import Confidence, Metrics
from optimizer.options.usercode import Function
from optimizer.system.lazy import np
from optimizer.tensors import arrays, feeds
from optimizer.tensors.arrays import Feed
from optimizer.tensors.comparison import distance
from optimizer.tuning import devices
from passes import reference as stored

# The engine as it runs here, and on a CPU that emulates FP16, the same graph with real FP16 rounding.
_EXACT, _ROUNDED = "exact", "rounded"
# A corner fails when it is this many times worse than the worst real sample, and beyond the default for its precision.
_CORNER_FACTOR = 3


class ParityOptions(Options):
    metrics: Metrics | None = None
    """These replace the defaults for the engine's precision."""
    confidence: Confidence | None = None
    """Judge every metric on the unfavourable end of its interval at this confidence."""
    postprocess: Function | None = None
    """`file.py:function`, from a batch's name-to-array outputs to the ones that the metrics judge."""
    data: str = "validation"
    """The data set to read."""
    reference: InputPath | None = None
    """Another ONNX model, or an `.npz` of stored outputs, in place of the exported model."""
    device: devices.DeviceOption = "auto"
    """Where the reference runs. `auto` is the GPU if a target needs one and onnxruntime-gpu is installed."""


def prepare(options: ParityOptions, setting: Setting) -> Uses:
    name = setting.data_set(options.data)
    if options.reference and options.reference.suffix.lower() not in (".onnx", ".npz"):
        raise InputError("`reference` must be an `.onnx` model or an `.npz` of stored outputs.")
    if options.metrics:
        options.metrics.check_data(setting.data[name])
    wanted = stored.ReferenceOptions(
        data=name, device=options.device, source=options.reference, keep_inputs=setting.deferred
    )
    data = {} if setting.deferred else {"validation": name}
    return replace(setting.engine_uses(), data=data, implied={"reference": Implied("reference", wanted)})


def check(options: ParityOptions, model: Mapping[str, Any], data: object) -> None:
    if options.metrics and not options.postprocess:
        options.metrics.check_outputs([output["name"] for output in model["outputs"]])


def run(options: ParityOptions, context: Context) -> None:
    engine = context.inputs["engine"].engine
    reference, folder = context.inputs["reference"], context.output("gate")

    def batches() -> Iterator[Feed]:
        if data := context.data.get("validation"):
            return (batch.feed for batch in data.batches(reference.inputs))
        return arrays.read(reference.folder / stored.INPUTS)

    def record(variant: str, compute: Callable[[Feed], Feed]) -> None:
        corners = arrays.read(reference.folder / stored.CORNER_INPUTS)
        stored.record(compute, batches(), folder / f"{variant}-{stored.OUTPUTS}")
        stored.record(compute, corners, folder / f"{variant}-{stored.CORNER_OUTPUTS}")

    with closing(engine.load()) as runner:
        record(_EXACT, engine.fitted(runner))
    with arrays.writing(folder / SAMPLES) as write:
        write(next(batches()))
        write(next(arrays.read(folder / f"{_EXACT}-{stored.OUTPUTS}")))
    if engine.description.emulated and engine.path.suffix == ".onnx":
        from calibration.graphs import graph
        from calibration.graphs.session import Session
        from calibration.rewrites import widen

        session = Session(widen.widen(graph.normalize(graph.load(engine.path)), keep_rounding=True), optimize=False)
        record(_ROUNDED, lambda feed: feeds.run_fitted(session.run, feed, engine.inputs, engine.profiles))


def _corner_gates(
    reference: Artifact, outputs: Path, allowed: limits.Tolerance, raw: Evaluation, ragged: bool
) -> Iterator[Gate]:
    """With `ragged`, the metrics allow outputs of another shape than the reference's, and so do the corners."""
    with np.errstate(all="ignore"):
        seen = [np.sqrt(c.powers[:, 0].max() / (c.powers[:, 1].mean() or 1)) for c in raw.comparisons.values()]
    limit = max([allowed.relative_error, *(_CORNER_FACTOR * float(e) for e in seen if math.isfinite(e))])
    expected = arrays.read(reference.folder / stored.CORNER_OUTPUTS)
    for label, wanted, got in zip(reference.meta["corners"], expected, arrays.read(outputs), strict=True):
        alike = {n: a for n, a in wanted.items() if not ragged or (n not in raw.odd and a.shape == got[n].shape)}
        # Where there is nothing to compare with, as for stored outputs, the engine need only be finite.
        error = distance(got | alike, got)
        failure = f"at {label} the relative error is {error:.3g}, and the limit is {limit:.3g}. Narrow the profile."
        yield Gate(f"corner[{label}]", error, "max", limit, failure)


def _judge_variant(options: ParityOptions, artifacts: Mapping[str, Artifact], variant: str) -> Verdict:
    reference, folder, engine = artifacts["reference"], artifacts["gate"].folder, artifacts["engine"].engine.description
    raw = evaluation = stored.evaluation(reference, folder / f"{variant}-{stored.OUTPUTS}")
    allowed = limits.tolerance(engine.asked, tf32=engine.tf32)
    found = [gates.finite_gate(raw)]
    if not raw.non_finite:
        evaluation = raw.processed(options.postprocess)
        found = [gates.finite_gate(evaluation)]
    if not evaluation.non_finite:
        found += gates.judge(
            options.metrics or limits.default_metrics(allowed, evaluation), evaluation, options.confidence
        )
    ragged = evaluation is not raw or not any(gate.details.get("output") for gate in found)
    found += _corner_gates(reference, folder / f"{variant}-{stored.CORNER_OUTPUTS}", allowed, raw, ragged)
    measured = {"metrics": summary.figures(evaluation, found), "changed": summary.most_changed(evaluation)}
    return Verdict(found, measured, gates.caveats(found) + _caveats(artifacts, evaluation, measured["metrics"]))


def _caveats(artifacts: Mapping[str, Artifact], evaluation: Evaluation, figures: Any) -> list[str]:
    reference = artifacts["reference"].meta
    caveats = []
    if reference["random"]:
        caveats.append("judged on random data, which says little about accuracy on real data")
    calibrated = set(artifacts["statistics"].meta["fingerprints"]) if "statistics" in artifacts else set()
    if shared := sum(sample in calibrated for sample in reference["fingerprints"]):
        caveats.append(f"{shared} of the samples that parity reads are calibration samples, which flatters it")
    if (top1 := figures.get("reference_top1")) is not None and top1 <= summary.chance(evaluation):
        spans = ", ".join(
            f"`{name}` runs from {low:.3g} to {high:.3g}" for name, (low, high) in reference["spans"].items()
        )
        pixels = any(low >= 0 and 50 < high <= 255 for low, high in reference["spans"].values())
        advice = (
            "Pixels from 0 to 255 may need `scale`, `mean` and `std`" if pixels else "Check labels and preprocessing"
        )
        caveats.append(f"the FP32 model's own top-1 is {top1:.1%}, near chance{'; ' if spans else ''}{spans}. {advice}")
    return caveats


def _worse(first: Gate, second: Gate) -> Gate:
    return min(first, second, key=lambda g: (g.passed, -(g.details.get("needed_atol") or 0), g.margin))


def judge(options: ParityOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    exact = _judge_variant(options, artifacts, _EXACT)
    if not (artifacts["gate"].folder / f"{_ROUNDED}-{stored.OUTPUTS}").exists():
        unrounded = "judged with FP16 weights and FP32 arithmetic: run `optimize verify --run` on a device with FP16"
        emulated = artifacts["engine"].engine.description.emulated
        return replace(exact, caveats=[*exact.caveats, unrounded]) if emulated else exact
    rounded = _judge_variant(options, artifacts, _ROUNDED)
    found = [replace(gate, failure=f"with real FP16 rounding, {gate.failure}") for gate in rounded.gates]
    if [gate.name for gate in found] == [gate.name for gate in exact.gates]:
        return replace(rounded, gates=list(map(_worse, found, exact.gates)))
    return replace(rounded, gates=found) if exact.passed else exact


PASS = Pass(
    ParityOptions,
    run,
    takes=("engine",),
    gives=("gate",),
    prepare=prepare,
    check=check,
    judge=judge,
    # The reference and its device reach the key through the reference's outputs.
    unkeyed=("metrics", "confidence", "postprocess", "reference", "device"),
    replayable=True,
)
