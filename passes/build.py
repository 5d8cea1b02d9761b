"""`build`: the target's deployable file, with the run settings that it is validated under."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from calibration.precisions import lowest
from optimizer.api import Context, Implied, Pass, Setting, Uses
from optimizer.backends import BuildOptions, Engine, Request, Survey, all_backends, backend, layers, runtime_files
from optimizer.backends.description import EngineDescription
from optimizer.data.random import Random, RandomOptions
from optimizer.errors import SetupError
from optimizer.options import AnyCase
from optimizer.storage import digests
from optimizer.system import tools
from optimizer.system.targets import Target
from optimizer.tensors import feeds, signature
from optimizer.tensors.arrays import Feed
from optimizer.tensors.description import Interface
from passes.fold import Fold

if TYPE_CHECKING:
    import onnx_ir as ir

_TUNING_BATCHES = 3
_BACKEND_OPTIONS = dict.fromkeys(known.options for known in all_backends() if known.options is not BuildOptions)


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


def _placed(target: Target | None, options: BuildOptions) -> Target:
    assert target is not None
    return target if options.device is None or not target.runtime.gpu else replace(target, device=options.device)


def _require_builder(target: Target) -> None:
    if target.runtime.offline_tools is None:
        try:
            target.require()
        except SetupError as error:
            raise SetupError(f"{error}\n  {target.runtime.offline_advice}") from error
    tools.require(target.runtime.offline_tools or (), f"target {target.name}")


def prepare(options: BuildEntry, setting: Setting) -> Uses:
    target = _placed(setting.target, options)
    runtime = target.runtime
    deferred = options.validation == "deferred" and runtime.gpu
    offline = deferred and runtime.offline_tools is not None
    tuning = setting.tuning_data if runtime.tunes and options.tune and not offline else None
    return Uses(
        data={"tuning": tuning} if tuning else {},
        tools=(runtime.offline_tools or ()) if offline else runtime.tools,
        device=None if offline else target.hardware(),
        facts=BuildFacts(backend=target.backend, gpu=target.gpu, index=target.device, offline=offline),
        implied={"profiles": Implied("shapes")} if runtime.gpu and "profiles" not in setting.upstream else {},
        # A GPU build picks kernels by timing them.
        alone=runtime.gpu,
        require=partial(_require_builder, target) if deferred else target.require,
        deferred=deferred,
    )


def _samples(context: Context[BuildFacts], inputs: signature.Signature) -> list[Feed]:
    data = context.data.get("tuning") or Random(random=RandomOptions())
    return [feeds.typical(b.feed, inputs, context.profiles) for b in islice(data.batches(inputs), _TUNING_BATCHES)]


def _batched(model: ir.Model, interface: Interface) -> bool:
    """Whether axis 0 of every input and output is a batch that can vary."""
    from calibration.graphs.graph import DATA_DEPENDENT

    firsts = [(tensor.shape or [0])[0] for tensor in (*interface.inputs, *interface.outputs)]
    named = len(set(firsts)) == 1 and firsts[0] != "?"
    return all(isinstance(size, str) for size in firsts) and (
        named or not any(n.op_type in DATA_DEPENDENT for n in model.graph.all_nodes())
    )


def make(options: BuildOptions, context: Context[BuildFacts], source: str, kind: str) -> None:
    """Build the input `source` into the output `kind`."""
    from calibration.graphs import precision

    target = _placed(context.target, options)
    offline = context.facts.offline
    given = context.inputs[source]
    model = context.load_model(source)
    folder = context.output(kind)

    # Read before the backend has the model, since it may change it.
    asked_layers = layers.asked_of(model, context.profiles, given.model.reasons, given.model.costs)
    asked = [given.model.precision, *(layer.asked for layer in asked_layers), *precision.quantized_in(model)]
    interface = Interface(**signature.describe(model), accepted=given.model.accepted)
    profiles = context.profiles
    samples = _samples(context, interface.signature) if target.runtime.tunes and not offline else []
    if "fold" in context.inputs:
        fold = Fold.model_validate(context.inputs["fold"].meta)
        model, interface = fold.applied(model, interface, gpu=target.runtime.gpu)
        if fold.pixels:
            profiles, samples = list(map(fold.pixels.profile, profiles)), list(map(fold.pixels.recovered, samples))

    request = Request(
        model=model,
        folder=folder,
        target=target,
        options=options,
        profiles=profiles,
        samples=samples,
        hints=context.hints,
        offline=offline,
    )
    built = backend(target).build(request)
    settings = built.settings.model_dump(mode="json")
    if target.runtime.gpu:
        settings |= {"gpu": target.gpu, "device": target.device}
    description = EngineDescription(
        **interface.to_json(),
        **dict(layers.surveyed(asked_layers, Survey())),
        backend=target.backend,
        file=built.file,
        sha256=digests.of_file(folder / built.file),
        bytes=sum(path.stat().st_size for path in runtime_files(folder)),
        profiles=profiles,
        device=(target.gpu or "a GPU elsewhere") if offline else target.hardware(),
        runtime=built.runtime,
        settings=settings,
        batched=_batched(model, interface),
        dynamic_int8=any(node.op_type == "DynamicQuantizeLinear" for node in model.graph),
        tf32=options.tf32 and target.runtime.gpu,
        asked=lowest(asked).name,
        caveats=[],
    )
    if not offline:
        table = layers.surveyed(asked_layers, backend(target).survey(Engine(folder, description)))
        description = description.model_copy(update=dict(table, caveats=layers.caveats(table)))
    context.describe(kind, **description.to_json())
    context.notes |= built.notes
    for path in digests.files_in(given.folder / "attachments"):
        shutil.copyfile(path, folder / path.name)


def run(options: BuildEntry, context: Context[BuildFacts]) -> None:
    make(options, context, "model", "engine")
    if options.validation == "deferred" and context.target and not context.target.runtime.gpu:
        context.warnings.append("`validate: deferred` is for GPUs, so this engine is validated here")


PASS = Pass(
    BuildEntry,
    run,
    takes=("model",),
    may_take=("profiles", "fold"),
    gives=("engine",),
    tools=("onnx",),
    per_target=True,
    prepare=prepare,
)
