"""`parity`: the engine against the original FP32 model, on real data and at each profile's corners.

`run` stores measurements, so a changed threshold is judged without running the engine again.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimizer.api import (
    MADE_UP,
    SAMPLES,
    Artifact,
    Context,
    Gate,
    Implied,
    Options,
    Pass,
    Setting,
    Traits,
    Uses,
    Verdict,
)
from optimizer.backends.engine import BuiltEngine
from optimizer.core.options import InputPath, Names, Share, usercode
from optimizer.core.options.usercode import Function
from optimizer.core.tensors import arrays
from optimizer.core.tensors.made_up import made_up_samples
from optimizer.data.images import Images
from optimizer.evaluation import long_recording
from optimizer.evaluation.limits import Confidence
from optimizer.evaluation.metrics import Metrics
from optimizer.evaluation.neighbours import neighbour_error, neighbour_gate
from optimizer.evaluation.reference import INPUTS, Reference
from optimizer.evaluation.request import EvaluationRequest
from optimizer.folding.heads import head_of
from optimizer.folding.pixels import Pixels
from optimizer.folding.reference import FoldedReference
from optimizer.pipeline import devices
from optimizer.runtime import Feed, InputError
from optimizer.runtime.engines import Runner
from passes import fidelity
from passes.reference import ReferenceOptions

if TYPE_CHECKING:
    from optimizer.evaluation.recording import Recording

_PICTURES = "pictures.json"


class AccuracyOptions(Options):
    metrics: Metrics | None = None
    """These replace the defaults for the engine's precision."""
    confidence: Confidence | None = None
    """Judge every metric on the unfavourable end of its interval at this confidence."""
    postprocess: Function | None = None
    """`file.py:function`, from a batch's name-to-array outputs to the ones that the metrics judge."""
    may_lose: Names = ()
    """Classes that may collapse, by name or as wildcards. Any other that does fails, whatever the `metrics`."""
    data: str = "validation"
    """The data set to read."""
    reference: InputPath | None = None
    """Another ONNX model, or an `.npz` of stored outputs, in place of the exported model."""
    device: devices.DeviceOption = "auto"
    """Where the reference runs. `auto` is the GPU if a target needs one and onnxruntime-gpu is installed."""

    def request(self, artifacts: Mapping[str, Artifact]) -> EvaluationRequest:
        """Return what to evaluate. A gate that was deferred by an earlier release has no task."""
        task = artifacts["task"].processor.task if "task" in artifacts else None
        if task and "engine" in artifacts and "postprocess" in artifacts["engine"].engine.description.folded:
            task = head_of(task).folded_task()
        return EvaluationRequest(self.metrics, self.postprocess, task=task)


class ParityOptions(AccuracyOptions):
    keep_defaults: bool = False
    """Keep the default gates too, but for those that `metrics` names."""
    within: Share | None = None
    """How far the task's score may fall. The default gates' limits follow from it, and are kept beside `metrics`."""


@dataclass(frozen=True)
class MeasurementKey:
    """The part of `metrics` that decides what `run` stores. It is here for the key, which leaves thresholds out."""

    columns: list[str]
    conventions: bool
    functions: bool
    inputs: bool

    @classmethod
    def of(cls, request: EvaluationRequest) -> MeasurementKey:
        return cls(sorted(request.columns), request.asks_for_conventions, bool(request.functions), request.inputs)


def traits(options: AccuracyOptions) -> Traits:
    tensors = options.postprocess or options.reference or (options.metrics and options.metrics.reads_tensors())
    return Traits(gated_data=options.data if isinstance(options, ParityOptions) else None, reads_tensors=bool(tensors))


def prepare(options: AccuracyOptions, setting: Setting) -> Uses:
    name = setting.data_set(options.data)
    if options.reference and options.reference.suffix.lower() not in (".onnx", ".npz"):
        raise InputError("`reference` must be an `.onnx` model or an `.npz` of stored outputs.")
    if options.metrics:
        options.metrics.check_data(setting.data[name])
    wanted = ReferenceOptions(data=name, device=options.device, source=options.reference, keep_inputs=setting.deferred)
    # With a function or another reference, the user says what is right.
    own_labels = not (usercode.named_in(options) or options.reference)
    implied = fidelity.implied(name, setting, labels=own_labels)
    implied |= {"reference": Implied("reference", wanted)} | setting.task_step(name)
    if setting.deferred:
        return replace(setting.engine_uses(), implied=implied)
    uses = setting.engine_uses(validation=name)
    return replace(uses, implied=implied, facts=MeasurementKey.of(options.request({})))


def check(options: AccuracyOptions, model: Mapping[str, Any], data: object) -> None:
    if options.metrics and not options.postprocess:
        options.metrics.check_outputs([output["name"] for output in model["outputs"]])


def reference_for(artifacts: Mapping[str, Artifact]) -> Reference:
    """Return the reference in the engine's terms, which are the exported model's unless the engine is folded."""
    reference = Reference.at(artifacts["reference"].folder, artifacts["reference"].meta)
    if not (folded := artifacts["engine"].engine.description.folded):
        return reference
    processor = artifacts["task"].processor
    pixels = Pixels.of(processor.preprocessor, reference.inputs) if "preprocess" in folded else None
    task = processor.task if "postprocess" in folded else None
    return FoldedReference(reference.folder, reference.description, pixels, task)


def open_recording(options: ParityOptions, artifacts: Mapping[str, Artifact], folder: Path) -> Recording:
    from optimizer.evaluation.accuracy import Accuracy
    from optimizer.evaluation.recording import Recording

    reference = reference_for(artifacts)
    engine = artifacts["engine"].engine.description
    accuracy = Accuracy(
        reference.description,
        engine.tolerance,
        options.metrics,
        keep_defaults=options.keep_defaults or options.within is not None,
        within=options.within,
        confidence=options.confidence,
        may_lose=options.may_lose,
        postprocessed=options.postprocess is not None,
    )
    return Recording(folder, reference, options.request(artifacts), accuracy.judge)


def _can_simulate_rounding(engine: BuiltEngine) -> bool:
    return engine.description.emulated and engine.path.suffix == ".onnx" and not engine.description.graphs


def _fp16_rounding_runner(engine: BuiltEngine) -> Callable[[Feed], Feed]:
    from calibration.graphs import graph
    from calibration.graphs.session import Session
    from calibration.rewrites import widen

    session = Session(widen.widen(graph.normalize(graph.load(engine.path)), keep_rounding=True), optimize=False)
    return engine.description.batched_runner(session.run, engine.profiles)


def variants(engine: BuiltEngine, runner: Runner) -> dict[str, Callable[[Feed], Feed]]:
    """Return the ways to run it that the gates judge: as it is, and with the rounding that this device leaves out."""
    from optimizer.evaluation.accuracy import EXACT, ROUNDED

    rounded = {ROUNDED: _fp16_rounding_runner(engine)} if _can_simulate_rounding(engine) else {}
    return {EXACT: engine.batched_runner(runner)} | rounded


def _probe(engine: BuiltEngine, runner: Runner, feed: Feed, *, independent: bool) -> dict[str, float | None]:
    """Return what the data does not show: the errors that a batch's other samples cause, and that the KV cache does."""
    found, run = dict[str, float | None](), runner.run
    if engine.generation:
        decoder = engine.description.decoder(runner, engine.profiles)
        found["cache_error"], run = decoder.cache_error(feed), decoder.logits
    if independent:
        found["neighbour_error"] = neighbour_error(run, feed, engine.description.signature, engine.profiles)
    return {name: min(error, 1e9) for name, error in found.items() if error is not None}


def run(options: ParityOptions, context: Context[Any]) -> None:
    engine, folder = context.inputs["engine"].engine, context.output("gate")
    recording = open_recording(options, context.inputs, folder)

    def batches() -> Iterator[Feed]:
        if data := context.data.get("validation"):
            return (batch.feed for batch in data.batches(recording.reference.inputs))
        return recording.reference.read(INPUTS)

    with closing(engine.load()) as runner:
        exact, first = engine.batched_runner(runner), next(batches())
        arrays.write_all(folder / SAMPLES, [first, exact(first)])
        context.reusable = recording.record(variants(engine, runner), batches, corners=True)
        errors = _probe(engine, runner, first, independent=recording.reference.description.independent)
        if (wanted := recording.reference.description.long_transcript) is not None:
            job = context.inputs["task"].processor, runner, engine.description, engine.profiles
            got = long_recording.transcribe(*job, context.data.get("validation"))
            errors[long_recording.NAME] = long_recording.error(got, wanted)
        made_up, telling = made_up_samples(exact, batches, engine.description.replay_limit)
    if made_up:
        arrays.write_all(folder / MADE_UP, made_up)
    context.describe("gate", **errors, telling=telling)
    if isinstance(data := context.data.get("validation"), Images):
        save_pictures(recording.most_changed(), data, folder)


def save_pictures(names: Iterable[str], data: Images, folder: Path) -> None:
    (folder / _PICTURES).write_text(json.dumps({name: data.picture(name) for name in names}), encoding="utf-8")


def with_pictures(verdict: Verdict, folder: Path) -> Verdict:
    pictures = json.loads((folder / _PICTURES).read_bytes()) if (folder / _PICTURES).exists() else {}
    samples = verdict.measured["changed"]
    changed = [s | {"picture": pictures[s["name"]]} if s.get("name") in pictures else s for s in samples]
    return replace(verdict, measured=verdict.measured | {"changed": changed})


def judge(options: ParityOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    recording, engine = open_recording(options, artifacts, artifacts["gate"].folder), artifacts["engine"].engine
    verdict, caveats = with_pictures(recording.verdict(), recording.folder), []
    gates, errors = list(verdict.gates), artifacts["gate"].meta
    if (error := errors.get("cache_error")) is not None:
        limit = engine.description.tolerance.kl
        failure = f"decoding through the cache differs from a full pass by a KL of {error:.3g}; the limit is {limit:g}."
        gates.append(Gate("cache_error", error, "max", limit, failure))
    if (error := errors.get("neighbour_error")) is not None:
        gates.append(neighbour_gate(error))
    gates += long_recording.gates(errors.get(long_recording.NAME), verdict.measured["metrics"])
    failed = fidelity.failed_gates(artifacts)
    if options.metrics and not (options.keep_defaults or options.within is not None or options.metrics.reads_labels()):
        # The recipe gates on tensors alone, so its folders or columns need not be this model's classes.
        caveats += [gate.failure.removesuffix(".") for gate in failed if gate.name == fidelity.ABOVE_CHANCE]
        failed = [gate for gate in failed if gate.name != fidelity.ABOVE_CHANCE]
    calibrated = set(artifacts["statistics"].meta["fingerprints"]) if "statistics" in artifacts else set()
    if shared := sum(sample in calibrated for sample in recording.reference.description.fingerprints):
        caveats.append(f"{shared} of the samples that parity reads are calibration samples, which flatters it")
    if engine.description.emulated and not _can_simulate_rounding(engine):
        caveats.append("judged with FP16 weights and FP32 arithmetic: run `optimize verify --run` on an FP16 device")
    return replace(verdict, gates=failed + gates, caveats=verdict.caveats + caveats)


# The reference and its device reach the key through the reference's outputs.
UNKEYED = ("data", "metrics", "confidence", "may_lose", "postprocess", "reference", "device")

PASS = Pass(
    ParityOptions,
    run,
    takes=("engine",),
    gives=("gate",),
    traits=traits,
    prepare=prepare,
    check=check,
    judge=judge,
    unkeyed=(*UNKEYED, "keep_defaults", "within"),
    replayable=True,
)
