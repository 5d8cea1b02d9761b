"""Builds for ONNX Runtime on CUDA: tries each setting that matters, and keeps those that are faster and still right."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from calibration.graphs import graph, precision
from calibration.graphs.cost import COMPUTE
from calibration.precisions import BF16, FP16, FP32
from calibration.rewrites import one_token, packed
from optimizer.backends import BuildOptions, BuildRequest, Built, timing
from optimizer.backends.onnxruntime import cuda_biases, cuda_kernels, decoders, fusion
from optimizer.backends.onnxruntime.cpu_builder import FILE
from optimizer.backends.onnxruntime.decoders import attention, norms, products, step
from optimizer.core.tensors import feeds
from optimizer.core.tensors.comparison import distance
from optimizer.core.tensors.description import describe_model
from optimizer.runtime import Feed
from optimizer.runtime.engines.onnxruntime_cuda import CudaRunner, CudaSettings

# A setting must gain this much to be worth its risk.
_MIN_SPEEDUP = 1.02
# The relative error that another kernel may bring, in a model that is all FP32 and in any other.
_FP32_TOLERANCE = 1e-3
_TOLERANCE = 2e-2
# Carried biases round more coarsely, which is only worth it while it stays near FP16's own error.
_CARRIED_TOLERANCE = 5e-3
# The bits for flash attention, memory-efficient attention and the plain kernel.
_NO_CUDNN_ATTENTION = {"sdpa_kernel": 1 | 2 | 16}


@dataclass(frozen=True)
class _CudaConfig:
    model: ir.Model
    path: Path
    provider: dict[str, Any]
    graphs: list[dict[str, list[int]]] = field(default_factory=list)
    merged: dict[str, list[str]] = field(default_factory=dict)
    # A tighter limit on the error than the tuner's own.
    tolerance: float = 1.0

    @property
    def settings(self) -> CudaSettings:
        return CudaSettings(provider=self.provider, graphs=self.graphs, merged=self.merged)


# A setting's name, the choice with it, and the gain that it must bring.
_Candidate = tuple[str, _CudaConfig, float]


class _CudaTuner:
    def __init__(self, request: BuildRequest[BuildOptions], first: _CudaConfig) -> None:
        self._request = request
        self._index = request.target.index or 0
        sample = request.samples[0]
        self._corners = [feed for _, feed in feeds.corners(sample, request.profiles)] or [sample]
        self._feeds = [*request.samples, *self._corners]
        exact = set(precision.node_precisions(request.model).values()) <= {FP32.name} and not request.options.tf32
        self._tolerance = _FP32_TOLERANCE if exact else _TOLERANCE
        self._expected, self._seconds = self._measure(first)
        self.best = first
        self.trials: list[dict[str, Any]] = [{"setting": "plain", "ms": self._seconds * 1000, "kept": True}]

    def _measure(self, choice: _CudaConfig) -> tuple[list[Feed], float]:
        with closing(CudaRunner(choice.path, choice.settings, self._index)) as runner:
            outputs = [runner.run(feed) for feed in self._feeds]
            (seconds,) = timing.time_interleaved([runner.device_timer(self._feeds[0])], seconds=0.4, warmup=5)
            return outputs, median(seconds)

    def consider(self, name: str, choice: _CudaConfig, gain: float) -> None:
        try:
            outputs, seconds = self._measure(choice)
        except Exception as error:
            self.trials.append({"setting": name, "kept": False, "refused": str(error).strip()[:300]})
            return
        deviation = max(distance(*pair) for pair in zip(self._expected, outputs, strict=True))
        kept = deviation <= min(self._tolerance, choice.tolerance) and seconds * gain < self._seconds
        self.trials.append({"setting": name, "ms": seconds * 1000, "relative_error": min(deviation, 1e9), "kept": kept})
        if kept:
            self.best, self._seconds = choice, seconds

    def candidates(self, folder: Path) -> Iterator[_Candidate]:
        """Yield settings on top of the best so far. Graphs go first, or launch overhead would hide the rest."""

        def rewritten(name: str, base: _CudaConfig, result: fusion.Rewritten | None) -> Iterator[_Candidate]:
            if result:
                path = folder / f"{len(self.trials)}.onnx"
                graph.save(result[0], path)
                yield name, replace(base, model=result[0], path=path, merged=base.merged | result[1]), _MIN_SPEEDUP

        shaped = any(span.get("values") for profile in self._request.profiles for span in profile.values())
        shapes = [{name: list(array.shape) for name, array in feed.items()} for feed in self._corners]
        capturable = graph.has_static_flow(self.best.model) and not shaped
        # Graphs need only be right here. `prune_graphs` then decides on each shape by itself.
        if capturable:
            yield "CUDA graphs", replace(self.best, graphs=shapes), 0
        narrow = one_token.narrow(self.best.model)
        yield from rewritten("one token in the last layers", self.best, None if narrow is None else (narrow, {}))
        yield from rewritten("patches as a MatMul", self.best, cuda_kernels.patch_conv_to_matmul(self.best.model))
        unfused = self.best
        for name, joined in (("fused attention", True), ("fused attention, with projections apart", False)):
            yield from rewritten(name, unfused, fusion.fuse(unfused.model, packed=joined))
        if self.best is not unfused:
            provider = self.best.provider | _NO_CUDNN_ATTENTION
            yield "attention without cuDNN", replace(self.best, provider=provider), _MIN_SPEEDUP
        if capturable and not self.best.graphs and self.best is not unfused:
            yield "CUDA graphs after fusion", replace(self.best, graphs=shapes), 0
        if any(node.op_type in ("Conv", "ConvTranspose") for node in self.best.model.graph.all_nodes()):
            for name, option in (
                ("NHWC", {"prefer_nhwc": 1}),
                ("fused convolution bias", {"fuse_conv_bias": 1}),
                ("exhaustive convolution search", {"cudnn_conv_algo_search": "EXHAUSTIVE"}),
            ):
                yield name, replace(self.best, provider=self.best.provider | option), _MIN_SPEEDUP
            biased = self.best
            split = cuda_biases.split_conv_biases(biased.model, carry=False)
            yield from rewritten("convolution biases apart", biased, split)
            carried = cuda_biases.split_conv_biases(biased.model, carry=True)
            yield from rewritten("convolution biases carried", replace(biased, tolerance=_CARRIED_TOLERANCE), carried)

    def prune_graphs(self) -> None:
        if not self.best.graphs:
            return
        kept = []
        with ExitStack() as stack:
            choices = (self.best, replace(self.best, graphs=[]))
            runners = [stack.enter_context(closing(CudaRunner(c.path, c.settings, self._index))) for c in choices]
            for shapes, feed in zip(self.best.graphs, self._corners, strict=True):
                timers = [runner.device_timer(feed) for runner in runners]
                captured, plain = map(median, timing.time_interleaved(timers, seconds=0.3, warmup=5))
                if captured < plain * _MIN_SPEEDUP:
                    kept.append(shapes)
                trial = {"setting": f"a CUDA graph at {shapes}", "ms": captured * 1000, "ms_without": plain * 1000}
                self.trials.append(trial | {"kept": shapes in kept})
        self.best = replace(self.best, graphs=kept)


def _build_decoder(request: BuildRequest[BuildOptions], context: int, provider: dict[str, Any]) -> Built:
    decoder = decoders.rewrite(request.model, context, ir.DataType.FLOAT16, joins_projections=True)
    model = norms.fuse(decoder.model)
    if not decoder.unfused and attention.operator_inputs(products.GATED):
        model = products.join_gates(model, decoder.merged)
    model = packed.rewrite(model, gpu=True)
    graph.save(model, request.folder / FILE, single_file=not decoder.static)
    if decoder.static:
        step.write(request.folder / FILE)
    settings = CudaSettings(
        provider=provider, merged=decoder.merged, in_place=not decoder.unfused, has_step=decoder.static
    )
    return Built(FILE, f"onnxruntime {ort.__version__}", settings, decoder.notes, ports=describe_model(model))


def _allows_tf32(request: BuildRequest[BuildOptions]) -> bool:
    """Barring it also keeps FP16 convolutions off the tensor cores, so it is barred only where a layer is FP32."""
    layers = (node for node in request.model.graph.all_nodes() if node.op_type in COMPUTE)
    return request.options.tf32 or all(precision.float_type(n.inputs[0]) in (FP16.name, BF16.name) for n in layers)


def build(request: BuildRequest[BuildOptions]) -> Built:
    provider = {"use_tf32": int(_allows_tf32(request)), "cudnn_conv_algo_search": "HEURISTIC"}
    if request.context:
        return _build_decoder(request, request.context, provider)
    notes = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        best = _CudaConfig(packed.rewrite(request.model, gpu=True), Path(folder, "plain.onnx"), provider)
        if request.options.tune and request.samples:
            graph.save(best.model, best.path)
            tuner = _CudaTuner(request, best)
            for name, choice, gain in tuner.candidates(Path(folder)):
                tuner.consider(name, choice, gain)
            tuner.prune_graphs()
            best = tuner.best
            notes = {"trials": tuner.trials}
        graph.save(best.model, request.folder / FILE, single_file=True)
    return Built(FILE, f"onnxruntime {ort.__version__}", best.settings, notes)
