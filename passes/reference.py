"""`reference`: the FP32 model's outputs on a data set and at each profile's corners, shared by every `parity`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from optimizer.api import MODEL, Context, InputPath, Options, Pass, Setting, Uses
from optimizer.core.storage import onnx_files
from optimizer.core.tensors import arrays
from optimizer.core.tensors.comparison import distance
from optimizer.core.tensors.corners import CornerRun, CornerSamples
from optimizer.data.audio import Audio
from optimizer.evaluation import long_recording, reference
from optimizer.evaluation.neighbours import MODEL_LIMIT, neighbour_error
from optimizer.evaluation.reference import CORNER_INPUTS, CORNER_OUTPUTS, INPUTS, ReferenceDescription, write
from optimizer.pipeline import devices
from optimizer.runtime import Array, Feed, InputError, np
from optimizer.runtime.batching import batch_size
from optimizer.runtime.engines.runners import FunctionRunner
from optimizer.runtime.preprocess import Batch
from optimizer.runtime.profiles import narrow_inputs
from passes.export import model_caller, open_program

_RANDOM_OPS = (
    "RandomNormal",
    "RandomUniform",
    "RandomNormalLike",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
    "Dropout",
)


class ReferenceOptions(Options):
    data: str
    device: devices.DeviceOption
    # Another ONNX model, or an .npz of stored outputs.
    source: InputPath | None = None
    # The samples too are kept, for a gate that runs on another host.
    keep_inputs: bool = False


@dataclass(frozen=True)
class ReferenceFacts:
    device: str


def prepare(options: ReferenceOptions, setting: Setting) -> Uses:
    device = devices.resolve(options.device, setting)
    data = {"validation": setting.data_set(options.data)}
    local = options.source is not None and options.source.suffix.lower() == ".onnx"
    uses = Uses(data=data, device=device.name, facts=ReferenceFacts(device.kind), require=device.require, local=local)
    hears = isinstance(setting.data[options.data], Audio) and (local or not options.source) and not options.keep_inputs
    return replace(uses, implied=setting.task_step(options.data)) if hears else uses


@contextmanager
def _replay_stored_outputs(path: Path, names: list[str]) -> Iterator[Callable[[Feed], Feed]]:
    try:
        with np.load(path) as archive:
            stored = {name: archive[name] for name in names if name in archive}
    except Exception as error:
        raise InputError(f"reference: {path} is not a readable .npz archive ({error}).") from error
    if missing := [name for name in names if name not in stored or not stored[name].ndim]:
        raise InputError(f"reference: {path.name} needs an array for the output `{missing[0]}`, samples along axis 0.")
    used = 0

    def take(feed: Feed) -> Feed:
        nonlocal used
        start, used = used, used + batch_size(feed)
        return {name: array[start:used] for name, array in stored.items()}

    yield take
    if uneven := [name for name, array in stored.items() if len(array) != used]:
        name = uneven[0]
        raise InputError(f"reference: `{name}` in {path.name} has {len(stored[name])} samples, and the data {used}.")


def _reference_caller(
    options: ReferenceOptions, context: Context[ReferenceFacts], names: list[str]
) -> Callable[[Feed], Feed]:
    """Return one call of the model to compare with."""
    from calibration.graphs.session import Session
    from optimizer.runtime.engines.onnxruntime import REFUSALS

    original = context.inputs["original"]
    if options.source:
        context.discovered |= onnx_files.read(options.source)[1]
    try:
        if original.model.opaque and not options.source:
            session = open_program(original)
        else:
            session = Session(options.source or original.folder / MODEL, context.facts.device)
    except REFUSALS as error:
        way_out = "Give `parity` a `reference:` model or stored outputs"
        raise InputError(f"ONNX Runtime cannot run the FP32 model: {error}\n  {way_out}.") from error
    inputs = original.inputs
    if set(names) - set(session.outputs) or set(session.inputs) - {tensor.name for tensor in inputs}:
        raise InputError(f"reference: it maps {session.inputs} to {session.outputs}, and must have the model's names.")
    call = model_caller(original, session)
    return lambda feed: {name: array for name, array in call(feed).items() if name in names}


def _has_floats(array: Array) -> bool:
    return array.dtype.kind == "f" and array.size > 0


def _random_nodes(context: Context[ReferenceFacts], first: Feed, again: Feed) -> list[str]:
    """Return the nodes to blame if two runs on one batch gave different outputs."""
    if distance(first, again) < 1e-6:
        return []
    nodes = context.load_model("original").graph.all_nodes()
    return [f"{node.op_type} (node {node.name})" for node in nodes if node.op_type in _RANDOM_OPS]


def _write_corners(runs: Iterable[CornerRun], described: ReferenceDescription, folder: Path) -> None:
    with arrays.writing(folder / CORNER_INPUTS) as write_feed, arrays.writing(folder / CORNER_OUTPUTS) as write_outputs:
        for corner in runs:
            if corner.caveat:
                described.corner_caveats.append(corner.caveat)
            if corner.feed is not None and corner.outputs is not None:
                described.corners.append(corner.label)
                write_feed(corner.feed)
                write_outputs(corner.outputs)


def run(options: ReferenceOptions, context: Context[ReferenceFacts]) -> None:
    original, data, folder = context.inputs["original"], context.data["validation"], context.output("reference")
    names = original.model.output_names
    stored = options.source if options.source and options.source.suffix.lower() == ".npz" else None
    inputs = narrow_inputs(original.inputs, context.profiles) if data.adapts else original.inputs
    described = ReferenceDescription(
        inputs=inputs,
        accepted=original.model.accepted,
        sizes=[],
        corners=[],
        spans={},
        random=data.synthetic,
        fingerprints=[],
        sequences=reference.sequence_outputs(original.model.outputs),
    )
    samples = CornerSamples()
    computing: AbstractContextManager[Callable[[Feed], Feed]]
    if stored:
        computing = _replay_stored_outputs(stored, names)
    else:
        call = _reference_caller(options, context, names)
        computing = nullcontext(original.model.batched_runner(call))
    with computing as compute, arrays.writing(folder / INPUTS) as write_inputs:

        def compute_and_record(feed: Feed) -> Feed:
            outputs = compute(feed)
            if options.keep_inputs:
                write_inputs(feed)
            if not described.input_bytes:
                described.spans = {n: [float(a.min()), float(a.max())] for n, a in feed.items() if _has_floats(a)}
                if not stored:
                    described.random_nodes = _random_nodes(context, outputs, compute(feed))
                    error = None if described.random_nodes else neighbour_error(call, feed, original.inputs)
                    described.independent = error is not None and error <= MODEL_LIMIT
            described.fingerprints += Batch(feed).fingerprints()
            described.input_bytes += sum(array.nbytes for array in feed.values())
            samples.add(feed)
            return outputs

        described.sizes = write(folder, compute_and_record, data.batches(inputs))
        # A cache's corners depend on each other, so `parity` decodes up to them instead.
        spans = [] if original.model.generation else context.profiles
        _write_corners(samples.run((lambda _: {}) if stored else compute, spans), described, folder)
    if "task" in context.inputs:
        job = context.inputs["task"].processor, FunctionRunner(call), original.model
        described.long_transcript = long_recording.transcribe(*job, context.profiles, data)
    context.describe("reference", **described.model_dump(mode="json"))
    context.notes["samples"] = sum(described.sizes)


PASS = Pass(
    ReferenceOptions,
    run,
    takes=("original",),
    may_take=("profiles",),
    gives=("reference",),
    tools=("onnxruntime",),
    prepare=prepare,
    unkeyed=("data", "device"),
    internal=True,
)
