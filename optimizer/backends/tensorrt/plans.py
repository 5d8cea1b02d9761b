"""Builds a plan through Polygraphy."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calibration.graphs import graph, precision
from calibration.rewrites import qdq_pairs
from optimizer.backends import BuildRequest
from optimizer.backends.engine import PARSED
from optimizer.backends.tensorrt import versions
from optimizer.backends.tensorrt.options import TensorRtOptions
from optimizer.backends.tensorrt.versions import LoweredModel
from optimizer.runtime import InputError, StepError, digests
from optimizer.runtime.engines.tensorrt_library import TensorRtLibrary
from optimizer.runtime.profiles import CORNERS, Profile

FILE = "model.plan"
_FOREIGN_QDQ = "\n  If the model was quantised for another runtime, start from its FP32 form and use `int8`."
_Request = BuildRequest[TensorRtOptions]
_UNPINNED = "TensorRT 8 could not hold this INT8 model's float layers to their precisions, so it chose them itself"


@dataclass(frozen=True)
class BuiltPlan:
    path: Path
    # The graph that the parser read.
    parsed: Path
    profiles: list[Profile]
    # For the step's entry in the manifest.
    notes: dict[str, Any]
    warnings: Sequence[str] = ()


def _unsupported_operators(model: ir.Model, parser: Any, trt: Any) -> list[str]:
    """Return every operator that the parser has neither an importer nor a plugin for, with its nodes."""
    registry = trt.get_plugin_registry()
    creators = getattr(registry, "all_creators", None) or getattr(registry, "plugin_creator_list", ())
    plugins = {creator.name for creator in creators}
    nodes = defaultdict(list)
    for node in model.graph.all_nodes():
        if node.op_type not in plugins and not parser.supports_operator(node.op_type):
            nodes[node.op_type].append(node.name)
    return [f"{op_type} at {', '.join(map(str, names))}" for op_type, names in nodes.items()]


def _qdq_advice(lowered: LoweredModel, request: _Request, library: TensorRtLibrary) -> str:
    if not precision.is_quantized(lowered.model):
        return ""
    if library.rtx and any(node.op_type in ("Conv", "ConvTranspose") for node in qdq_pairs.readers(lowered.model)):
        return (
            f"\n  {library.name} cannot build an INT8 convolution on every GPU. Use `fp16`, or the target `tensorrt`."
        )
    # A precision is asked only of a model that one of our passes has lowered.
    return "" if request.precision else _FOREIGN_QDQ


def _parse(lowered: LoweredModel, path: Path, library: TensorRtLibrary, request: _Request) -> tuple[Any, Any, Any]:
    trt, tools = library.trt, versions.polygraphy(library)
    graph.save(lowered.model, path, single_file=True)
    builder, network = tools.create_network(strongly_typed=library.strongly_typed)
    trt.init_libnvinfer_plugins(tools.get_trt_logger(), "")
    parser = trt.OnnxParser(network, tools.get_trt_logger())
    if request.options.version_compatible or request.options.hardware_compatible:
        parser.set_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)
    if not parser.parse_from_file(str(path)):
        problems = _unsupported_operators(lowered.model, parser, trt)
        for error in map(parser.get_error, range(parser.num_errors)):
            name = error.node_name() if hasattr(error, "node_name") else f"node {error.node()}"
            if not (name and any(name in problem for problem in problems)):
                problems.append(f"{name}: {error.desc()}")
        listed = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
        listed += _qdq_advice(lowered, request, library)
        raise InputError(f"{library.name} cannot build these. Replace them in the model, or give `plugins`:{listed}")
    return builder, network, parser


def _network_profiles(network: Any, profiles: Sequence[Profile]) -> list[Profile]:
    """Return each profile's spans for the inputs that TensorRT needs one for."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    shape_tensors = {tensor.name for tensor in inputs if tensor.is_shape_tensor}
    names = shape_tensors | {tensor.name for tensor in inputs if -1 in tuple(tensor.shape)}
    for profile in profiles or [{}]:
        if missing := names - profile.keys():
            name = min(missing)
            kind = "its values, since it is a shape" if name in shape_tensors else "its shape"
            raise InputError(f"TensorRT needs a min, opt and max for `{name}` ({kind}). Add them to `shapes`.")
    return [{name: span for name, span in profile.items() if name in names} for profile in profiles or [{}]]


def _builder_config(
    request: _Request, lowered: LoweredModel, library: TensorRtLibrary, profiles: list[Profile], cache: Path | None
) -> Any:
    trt = library.trt
    tools = versions.polygraphy(library)
    options = request.options
    converted = [tools.Profile() for _ in profiles]
    for profile, spans in zip(converted, profiles, strict=True):
        for name, span in spans.items():
            profile.add(name, *(span[corner] for corner in CORNERS))
    return tools.CreateConfig(
        profiles=converted,
        tf32=options.tf32,
        sparse_weights=options.sparsity,
        version_compatible=options.version_compatible,
        hardware_compatibility_level=trt.HardwareCompatibilityLevel.AMPERE_PLUS
        if options.hardware_compatible
        else None,
        builder_optimization_level=options.optimization_level,
        memory_pool_limits=None if options.workspace is None else {trt.MemoryPoolType.WORKSPACE: options.workspace},
        profiling_verbosity=trt.ProfilingVerbosity.DETAILED,
        precision_constraints="obey" if lowered.pinned else None,
        load_timing_cache=str(cache) if cache and cache.exists() else None,
        **dict.fromkeys(lowered.flags, True),
    )


def trtexec_command(
    request: _Request, lowered: LoweredModel, library: TensorRtLibrary, profiles: list[Profile], pinned: dict[str, str]
) -> str:
    """Return the command for the same build with NVIDIA's own tool."""
    options = request.options
    words = [library.command, f"--onnx={PARSED}", f"--saveEngine={FILE}", "--profilingVerbosity=detailed"]
    for number, profile in enumerate(profiles):
        if len(profiles) > 1:
            words.append(f"--profile={number}")
        if not profile:
            continue
        for corner in CORNERS:
            shapes = (f"{repr(n) if ':' in n else n}:{'x'.join(map(str, span[corner]))}" for n, span in profile.items())
            words.append(f"--{corner}Shapes={','.join(shapes)}")
    layers = ",".join(f"{name}:{precision}" for name, precision in pinned.items())
    switches = {
        "--stronglyTyped": library.strongly_typed and not library.rtx,
        "--noTF32": not options.tf32 and not library.rtx,
        "--sparsity=enable": options.sparsity,
        "--versionCompatible": options.version_compatible,
        "--hardwareCompatibilityLevel=ampere+": options.hardware_compatible,
        f"--builderOptimizationLevel={options.optimization_level}": options.optimization_level is not None,
        f"--memPoolSize=workspace:{(options.workspace or 0) / 2**20:g}": options.workspace is not None,
        "--precisionConstraints=obey": pinned,
        f"--layerPrecisions={layers}": pinned,
        f"--layerOutputTypes={layers}": pinned,
    }
    words += [f"--{flag}" for flag in lowered.flags] + [word for word, on in switches.items() if on]
    return shlex.join(words + [f"--staticPlugins={path.name}" for path in options.plugins])


def _timing_cache_path(request: _Request, library: TensorRtLibrary) -> Path | None:
    """Return the cache's path, one for each GPU and version. TensorRT for RTX times nothing as it builds."""
    if request.hints is None or library.rtx:
        return None
    request.hints.mkdir(parents=True, exist_ok=True)
    name = digests.of_value([library.name, request.target.hardware(), request.options.hardware_compatible])
    return request.hints / f"timing-{name[:16]}.cache"


def _build_plan(lowered: LoweredModel, request: _Request, library: TensorRtLibrary, folder: Path) -> BuiltPlan:
    tools = versions.polygraphy(library)
    from polygraphy.exception import PolygraphyException

    cache = _timing_cache_path(request, library)
    builder, network, parser = _parse(lowered, folder / PARSED, library, request)
    pinned = versions.pin(network, lowered.pinned, library.trt) if lowered.pinned else {}
    profiles = _network_profiles(network, request.profiles)
    try:
        config = _builder_config(request, lowered, library, profiles, cache)(builder, network)
        if library.rtx and not request.offline:
            # Left alone, it builds for the RTX families, and this GPU may be none of them.
            config.num_compute_capabilities = 1
            config.set_compute_capability(library.trt.ComputeCapability.CURRENT, 0)
        plan = tools.engine_bytes_from_network((builder, network, parser), config, cache and str(cache))
    except PolygraphyException as error:
        message = f"{library.name} could not build the engine ({error}). Its own reason is in this step's log."
        raise StepError(message + _qdq_advice(lowered, request, library)) from error
    (folder / FILE).write_bytes(plan)
    notes = {"trtexec": trtexec_command(request, lowered, library, profiles, pinned)}
    if cache and cache.exists():
        notes["timing_cache"] = digests.of_file(cache)
    return BuiltPlan(folder / FILE, folder / PARSED, list(filter(None, profiles)), notes)


def serialize(model: ir.Model, request: _Request, library: TensorRtLibrary, folder: Path) -> BuiltPlan:
    """Build `model`, in place of the request's, into `folder`."""
    lowered = versions.lower(model, library)
    try:
        return _build_plan(lowered, request, library, folder)
    except StepError:
        if not (lowered.pinned and precision.is_quantized(model)):
            raise
    # TensorRT 8.6 fails an assertion when it has to obey precisions in some Q/DQ models, such as one that takes uint8.
    return replace(_build_plan(replace(lowered, pinned={}), request, library, folder), warnings=[_UNPINNED])
