"""`parity`: the engine against the original FP32 model, on real data and at each profile's corners.

`run` only stores the engine's outputs, so a changed metric or threshold is judged without running it again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from optimizer import arrays, devices, feeds, limits, metrics
from optimizer.api import Artifact, Context, Gate, Implied, InputPath, Options, Pass, Setting, Uses, Verdict
from optimizer.arrays import Feed
from optimizer.backends import Engine
from optimizer.errors import InputError
from optimizer.limits import Metrics
from optimizer.metrics import Comparison
from optimizer.verdicts import finite
from passes import reference as stored

# The engine as it runs here, and on a CPU that emulates FP16, the same graph with real FP16 rounding.
_EXACT, _ROUNDED = "exact", "rounded"
# A corner fails when it is this many times worse than the worst real sample, and beyond the default for its precision.
_CORNER_FACTOR = 3


class ParityOptions(Options):
    metrics: Metrics | None = None
    """These replace the defaults for the engine's precision."""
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
        options.metrics.check(None, labelled=setting.data[name].labelled)
    wanted = stored.ReferenceOptions(
        data=name, device=options.device, source=options.reference, keep_inputs=setting.deferred
    )
    data = {} if setting.deferred else {"validation": name}
    return replace(setting.engine_uses(), data=data, implied={"reference": Implied("reference", wanted)})


def check(options: ParityOptions, model: Mapping[str, Any], data: object) -> None:
    if options.metrics:
        options.metrics.check([output["name"] for output in model["outputs"]], labelled=True)


def _record(compute: Callable[[Feed], Feed], batches: Iterable[Feed], path: Path) -> None:
    with arrays.writing(path) as write:
        for feed in batches:
            write(compute(feed))


def run(options: ParityOptions, context: Context) -> None:
    engine, source = (
        Engine(context.inputs["engine"].folder, context.inputs["engine"].meta),
        context.inputs["reference"].folder,
    )

    def record(variant: str, compute: Callable[[Feed], Feed]) -> None:
        data = context.data.get("validation")
        batches = (
            (batch.feed for batch in data.batches(context.inputs["reference"].inputs))
            if data
            else arrays.read(source / stored.INPUTS)
        )
        _record(compute, batches, context.output("gate") / f"{variant}-{stored.OUTPUTS}")
        _record(
            compute,
            arrays.read(source / stored.CORNER_INPUTS),
            context.output("gate") / f"{variant}-{stored.CORNER_OUTPUTS}",
        )

    with closing(engine.load()) as runner:
        record(_EXACT, engine.fitted(runner))
    if engine.meta["emulated"]:
        from calibration import graph, widen
        from calibration.session import Session

        session = Session(widen.widen(graph.normalize(graph.load(engine.path)), keep_rounding=True), optimize=False)
        record(_ROUNDED, lambda feed: feeds.run_fitted(session.run, feed, engine.inputs, engine.profiles))


def _compare(reference: Artifact, outputs: Path) -> tuple[dict[str, Comparison], list[str]]:
    """A comparison for each output whose shapes agree throughout, and the names of the others."""
    wanted, got = list(arrays.read(reference.folder / stored.OUTPUTS)), list(arrays.read(outputs))
    labels = [batch["labels"] for batch in arrays.read(reference.folder / stored.LABELS)] or None
    pairs = list(zip(wanted, got, strict=True))
    odd = [name for name in wanted[0] if any(name not in b or a[name].shape != b[name].shape for a, b in pairs)]
    sizes = reference.meta["sizes"]
    return {
        n: Comparison([a[n] for a in wanted], [b[n] for b in got], sizes, labels) for n in wanted[0] if n not in odd
    }, odd


def _corner_gates(
    reference: Artifact, outputs: Path, precision: str, comparisons: Mapping[str, Comparison]
) -> list[Gate]:
    with np.errstate(all="ignore"):
        seen = [np.sqrt(c.powers[:, 0].max() / (c.powers[:, 1].mean() or 1)) for c in comparisons.values()]
    limit = max([limits.DEFAULTS[precision][1], *(_CORNER_FACTOR * float(e) for e in seen if math.isfinite(e))])
    gates = []
    expected = arrays.read(reference.folder / stored.CORNER_OUTPUTS)
    for label, wanted, got in zip(reference.meta["corners"], expected, arrays.read(outputs), strict=True):
        # Stored outputs have no corners, and there the engine need only be finite.
        error = metrics.distance(wanted or got, got)
        failure = f"at {label} the relative error is {error:.3g}, and the limit is {limit:.3g}. Narrow the profile."
        gates.append(Gate(f"corner[{label}]", error, "max", limit, failure))
    return gates


def _summary(comparisons: Mapping[str, Comparison]) -> dict[str, Any]:
    main = comparisons[limits.class_output(comparisons)]
    values = {"cosine": min(c.cosines.mean() for c in comparisons.values())}
    values |= {"relative_error": max(c.relative_error for c in comparisons.values())}
    if main.fits_labels() and not main.non_finite:
        values |= {"top1": main.hits(1).mean(), "reference_top1": main.hits(1, of_reference=True).mean()}
        values |= {"agreement": main.agreements.mean()} | ({} if main.discrete else {"kl": main.divergences.mean()})
    return {name: finite(value) for name, value in values.items()} | {"samples": sum(main.sizes)}


def _judge_variant(
    options: ParityOptions, artifacts: Mapping[str, Artifact], variant: str
) -> tuple[list[Gate], dict[str, Any]]:
    reference, folder, precision = artifacts["reference"], artifacts["gate"].folder, artifacts["engine"].meta["asked"]
    comparisons, odd = _compare(reference, folder / f"{variant}-{stored.OUTPUTS}")
    broken = {name: found.non_finite for name, found in comparisons.items() if found.non_finite}
    failure = f"{', '.join(broken)} holds NaN or infinity, in the engine or the reference. No threshold passes that."
    gates = [Gate("finite", sum(broken.values()), "max", 0, failure), *[limits.shape_gate(odd)] * bool(odd)]
    if not comparisons:
        return gates, {}
    # FP32 layers that may multiply in TF32 have FP16's precision.
    precision = "fp16" if precision == "fp32" and artifacts["engine"].meta["tf32"] else precision
    if not broken:
        gates += limits.judge(options.metrics or limits.default_metrics(precision, comparisons), comparisons)
    gates += _corner_gates(reference, folder / f"{variant}-{stored.CORNER_OUTPUTS}", precision, comparisons)
    return gates, _summary(comparisons)


def _caveats(artifacts: Mapping[str, Artifact], summary: Mapping[str, Any]) -> list[str]:
    reference = artifacts["reference"].meta
    caveats = ["judged on random data, which says little about accuracy on real data"] * reference["random"]
    calibrated = set(artifacts["statistics"].meta["fingerprints"]) if "statistics" in artifacts else set()
    if shared := sum(sample in calibrated for sample in reference["fingerprints"]):
        caveats.append(f"{shared} of the samples that parity reads are calibration samples, which flatters it")
    if summary.get("reference_top1", 1) < 0.15:
        caveats.append(
            f"the FP32 model's own top-1 is {summary['reference_top1']:.1%}: check the labels and the preprocessing"
        )
    return caveats


def judge(options: ParityOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    gates, summary = _judge_variant(options, artifacts, _EXACT)
    if artifacts["engine"].meta["emulated"]:
        rounded, summary = _judge_variant(options, artifacts, _ROUNDED)
        rounded = [replace(gate, failure=f"with real FP16 rounding, {gate.failure}") for gate in rounded]
        gates = rounded if all(gate.passed for gate in gates) else gates
    return Verdict(gates, {"metrics": summary}, _caveats(artifacts, summary))


PASS = Pass(
    ParityOptions,
    run,
    takes=("engine",),
    gives=("gate",),
    prepare=prepare,
    check=check,
    judge=judge,
    # The reference and its device reach the key through the reference's outputs.
    unkeyed=("metrics", "reference", "device"),
    replayable=True,
)
