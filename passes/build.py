"""`build`: the target's deployable file, with the run settings that it is validated under."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from calibration.precisions import FP16, lowest
from optimizer.api import PROGRAM, Context, Implied, Pass, Setting, Uses
from optimizer.backends import BuildOptions, BuildRequest, Built, Inspection, builder_of, inspect_engine, layers
from optimizer.backends.description import EngineDescription
from optimizer.backends.engine import BuiltEngine, runtime_files
from optimizer.core.options import AnyCase
from optimizer.core.system import tools
from optimizer.core.system.targets import Target
from optimizer.core.tensors import feeds
from optimizer.core.tensors.description import SPARSE, Interface, ModelDescription, describe_model
from optimizer.data.random import Random, RandomOptions
from optimizer.packaging import genai
from optimizer.runtime import Feed, InputError, SetupError, Signature, Tensor, digests, generation
from optimizer.runtime.engines import SHARED_WEIGHTS, STAGES, all_backends
from optimizer.runtime.profiles import CORNERS, Profile
from passes.export import TOKENIZER_FOLDER
from passes.fold import Fold

if TYPE_CHECKING:
    import onnx_ir as ir

_TUNING_BATCHES = 3
_ALL_OPTIONS = (builder_of(backend).options for backend in all_backends().values())
_BACKEND_OPTIONS = dict.fromkeys(options for options in _ALL_OPTIONS if options is not BuildOptions)


class BuildEntry(*_BACKEND_OPTIONS, BuildOptions):  # type: ignore[misc]
    validation: Annotated[Literal["now", "deferred"], AnyCase] = Field("now", alias="validate")
    """`deferred` publishes a GPU engine unvalidated, with what `optimize verify --run` needs to finish."""


@dataclass(frozen=True)
class BuildFacts:
    # These three are here to be part of the key.
    backend: str
    gpu: str | None
    index: int | None
    # The engine is for a GPU elsewhere.
    offline: bool
    # A server's own copy of the runtime, which may be older, is to load it.
    served: bool = False


def _with_device(target: Target | None, options: BuildOptions) -> Target:
    assert target is not None
    return target if options.device is None or not target.definition.gpu else replace(target, device=options.device)


def _require_builder(target: Target) -> None:
    if target.definition.offline_tools is None:
        try:
            target.require()
        except SetupError as error:
            raise SetupError(f"{error}\n  {target.definition.offline_advice}") from error
    tools.require(target.definition.offline_tools or (), f"target {target.name}")


def prepare(options: BuildEntry, setting: Setting) -> Uses:
    target = _with_device(setting.target, options)
    runtime = target.definition
    deferred = options.validation == "deferred" and runtime.gpu
    offline = deferred and runtime.offline_tools is not None
    tuning = setting.tuning_data if runtime.tunes and options.tune and not deferred else None
    served = bool({"triton", "oci"} & setting.formats)
    return Uses(
        data={"tuning": tuning} if tuning else {},
        tools=(runtime.offline_tools or ()) if offline else runtime.tools,
        device=None if offline else target.hardware(),
        facts=BuildFacts(target.backend, target.gpu, target.device, offline, served),
        implied={"profiles": Implied("shapes")} if runtime.gpu and "profiles" not in setting.upstream else {},
        # A GPU build picks kernels by timing them.
        alone=runtime.gpu,
        require=partial(_require_builder, target) if deferred else target.require,
        deferred=deferred,
    )


def _tuning_feeds(context: Context[BuildFacts], inputs: Signature, target: Target) -> list[Feed]:
    data = context.data.get("tuning") or Random(random=RandomOptions())
    if data.synthetic and not target.definition.tunes_on_noise:
        return []
    return [feeds.typical_feed(b.feed, inputs, context.profiles) for b in islice(data.batches(inputs), _TUNING_BATCHES)]


def _is_batched(model: ir.Model, interface: Interface) -> bool:
    """Whether axis 0 of every input and output is a batch that can vary."""
    from calibration.graphs.graph import DATA_DEPENDENT

    firsts = [(tensor.shape or [0])[0] for tensor in (*interface.inputs, *interface.outputs)]
    named = len(set(firsts)) == 1 and firsts[0] != "?"
    sized_by_data = (node.op_type in DATA_DEPENDENT for node in model.graph.all_nodes())
    return all(isinstance(size, str) for size in firsts) and (named or not any(sized_by_data))


def _shape_profiles(request: BuildRequest[Any]) -> list[Profile]:
    """Return the profiles without bounds on an integer input that gives no size, such as a timestep."""
    from calibration.graphs.shape_inputs import shape_inputs

    sizes = shape_inputs(request.model)
    kept = ({n: span for n, span in p.items() if n in sizes or not span.get("values")} for p in request.profiles)
    return list(filter(None, kept))


def _build_graph(request: BuildRequest[Any], interface: Interface, asked: str) -> tuple[EngineDescription, Built]:
    """Build one graph. Return its description, with no layers yet, and what the backend returned."""
    target, model, folder = request.target, request.model, request.folder
    # Read before the backend has the model, since it may change it.
    batched = _is_batched(model, interface)
    dynamic = any(node.op_type == "DynamicQuantizeLinear" for node in model.graph)
    profiles = _shape_profiles(request)
    folder.mkdir(exist_ok=True)
    built = builder_of(target.definition).build(request)
    settings = built.settings.to_json()
    if target.definition.gpu:
        settings |= {"gpu": target.gpu, "device": target.device}
    description = EngineDescription(
        **interface.to_json() | dict(built.ports),
        **dict(layers.as_built([], Inspection())),
        backend=target.backend,
        file=built.file,
        sha256=digests.of_file(folder / built.file),
        bytes=0,
        profiles=profiles if built.profiles is None else built.profiles,
        device=(target.gpu or "a GPU elsewhere") if request.offline else target.hardware(),
        runtime=built.runtime,
        settings=settings,
        batched=batched,
        dynamic_int8=dynamic,
        tf32=request.options.tf32 and target.definition.gpu,
        asked=asked,
        caveats=[],
    )
    return description, built


def _evaluate_size(size: int | str, known: dict[str, int]) -> int | None:
    """Return the size of an axis, whose name may be a formula of those that are `known`."""
    import onnx_ir as ir

    try:
        found = size if isinstance(size, int) else known.get(size) or ir.SymbolicDim(size).evaluate(known)
    except ValueError:
        return None
    return found if isinstance(found, int) else None


def _stage_profile(whole: Profile, interface: Interface, ports: Signature) -> Profile:
    """Return a stage's profile. The axes of what one stage hands the next follow from those of the model's inputs."""
    axes = [(n, t.name, axis) for t in interface.inputs if t.name in whole for axis, n in enumerate(t.shape or ())]
    known = {c: {n: whole[name][c][axis] for n, name, axis in axes if isinstance(n, str)} for c in CORNERS}

    def shape(port: Tensor, corner: str) -> list[Any]:
        if None in (sizes := [_evaluate_size(size, known[corner]) for size in port.shape or "?"]):
            raise InputError(
                f"the sizes of {port}, which the encoder gives the decoder, do not follow from the inputs'."
            )
        return sizes

    return {port.name: whole.get(port.name) or {corner: shape(port, corner) for corner in CORNERS} for port in ports}


def _build_stages(request: BuildRequest[Any], interface: Interface, asked: str) -> tuple[EngineDescription, Built]:
    """Build the encoder in a folder of its own, so that it runs once for a text and not for each token."""
    from calibration.graphs import stages

    once = [tensor.name for tensor in generation.prompt_inputs(interface.inputs)]
    graphs = {}
    for name, model in zip(STAGES, stages.split(request.model, once), strict=True):
        own = Interface(**describe_model(model))
        spans = [_stage_profile(p, interface, own.inputs) for p in request.profiles if request.target.definition.gpu]
        context = request.context if name == STAGES[-1] else None
        part = replace(request, model=model, folder=request.folder / name, profiles=spans, context=context)
        graphs[name], built = _build_graph(part, own, asked)
    paths = [request.folder / name / graph.file for name, graph in graphs.items()]
    # With no `context`, a server may load each graph as a model of its own, and needs it whole.
    if request.context and built.file.endswith(".onnx") and not any(request.folder.rglob("*.data")):
        stages.share_weights(paths, request.folder / STAGES[0] / SHARED_WEIGHTS)
        for graph, path in zip(graphs.values(), paths, strict=True):
            graph.sha256 = digests.of_file(path)
    decoder = graphs[STAGES[-1]]
    # The build may have given the cache another type.
    ports = {tensor.name: tensor for tensor in (*decoder.inputs, *decoder.outputs)}
    whole = {side: [ports.get(t.name, t) for t in getattr(interface, side)] for side in ("inputs", "outputs")}
    return decoder.model_copy(update=dict(interface, **whole, graphs=graphs, profiles=list(request.profiles))), built


def _build_whole(request: BuildRequest[Any], interface: Interface, asked: str) -> tuple[EngineDescription, Built]:
    staged = interface.generation is not None and interface.generation.start is not None
    return (_build_stages if staged else _build_graph)(request, interface, asked)


def build_trial(model: ir.Model, context: Context[Any], folder: Path) -> BuiltEngine:
    """Build a form of the step's model with the default options, in order to time it. The build may change `model`."""
    from calibration.graphs import graph, precision

    assert context.target is not None
    given = context.inputs["model"].model
    interface = Interface(**describe_model(graph.normalize(model)), accepted=given.accepted)
    interface.generation = given.generation
    request = BuildRequest(
        model=model,
        folder=folder,
        target=context.target,
        options=BuildEntry(),
        profiles=context.profiles,
        context=given.generation.context if given.generation else None,
    )
    description, _ = _build_whole(request, interface, lowest([given.precision, *precision.quantized_in(model)]).name)
    return BuiltEngine.at(folder, description.to_json())


def _require_buildable(model: ModelDescription, target: Target, *, folded: bool) -> None:
    if target.definition.reads_onnx and model.opaque:
        raise InputError(f"{target.backend} needs an ONNX graph, and there is none: {model.opaque}")
    excluded = "excluded by the recipe" in model.reasons.values()
    lost = {"fold": folded, "prune": model.pruned, "fp16: {exclude}": excluded}
    if not target.definition.reads_onnx and (name := next((name for name in lost if lost[name]), None)):
        raise InputError(f"`{name}` changes the ONNX graph, which {target.backend} does not read. Remove one of them.")


def build_engine(options: BuildOptions, context: Context[BuildFacts], source: str, kind: str) -> None:
    """Build the input `source` into the output `kind`."""
    from calibration.graphs import precision

    target, offline = _with_device(context.target, options), context.facts.offline
    given, model, folder = context.inputs[source], context.load_model(source), context.output(kind)
    _require_buildable(given.model, target, folded="fold" in context.inputs)
    if given.model.pruned == SPARSE and "sparsity" not in options.model_fields_set:
        options = options.model_copy(update={"sparsity": True})
    asked_layers = []
    if target.definition.reads_onnx:
        asked_layers = layers.compute_layers(model, context.profiles, given.model.reasons, given.model.costs)
    asked = lowest([given.model.precision, *(layer.asked for layer in asked_layers), *precision.quantized_in(model)])
    interface = Interface(**describe_model(model), accepted=given.model.accepted)
    if generating := given.model.generation:
        interface.generation = generating
    profiles = context.profiles
    tunes = target.definition.tunes and not (offline or generating)
    samples = _tuning_feeds(context, interface.signature, target) if tunes else []
    if "fold" in context.inputs:
        fold = Fold.model_validate(context.inputs["fold"].meta)
        model, interface = fold.apply(model, interface, gpu=target.definition.gpu)
        if fold.pixels:
            profiles, samples = list(map(fold.pixels.profile, profiles)), list(map(fold.pixels.recover, samples))

    request = BuildRequest(
        model=model,
        folder=folder,
        target=target,
        options=options,
        profiles=profiles,
        samples=samples,
        program=context.inputs["original"].folder / PROGRAM,
        precision=given.model.precision,
        shares={layer.name: layer.share for layer in asked_layers},
        ties_to_first=context.facts.served and target.definition.gpu,
        hints=context.hints,
        offline=offline,
        context=generating.context if generating and options.tune and not context.facts.served else None,
    )
    description, built = _build_whole(request, interface, asked.name)
    for layer in (layer for layer in asked_layers if layer.name in built.in_float):
        layer.asked, layer.reason = FP16.name, built.in_float[layer.name]
    if given.model.pruned:
        description.pruned = given.model.pruned
    description.bytes = sum(path.stat().st_size for path in runtime_files(folder))
    inspection = Inspection() if offline else inspect_engine(BuiltEngine.at(folder, description.to_json()))
    table = layers.as_built(asked_layers, inspection)
    description = description.model_copy(update=dict(table, caveats=[] if offline else layers.caveats(table)))
    context.describe(kind, **description.to_json())
    context.notes |= built.notes
    context.warnings.extend(built.warnings)
    attached = digests.files_in(given.folder / "attachments")
    if generating and generating.start is None and description.file.endswith(".onnx"):
        genai.write_config(folder, description)
        attached += digests.files_in(context.inputs["original"].folder / TOKENIZER_FOLDER)
    for path in attached:
        shutil.copyfile(path, folder / path.name)


def run(options: BuildEntry, context: Context[BuildFacts]) -> None:
    build_engine(options, context, "model", "engine")
    if options.validation == "deferred" and context.target and not context.target.definition.gpu:
        context.warnings.append("`validate: deferred` is for GPUs, so this engine is validated here")


PASS = Pass(
    BuildEntry,
    run,
    takes=("model", "original"),
    may_take=("profiles", "fold"),
    gives=("engine",),
    tools=("onnx",),
    per_target=True,
    prepare=prepare,
)
