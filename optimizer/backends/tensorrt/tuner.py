"""Builds for TensorRT: runs each form that a quantised model can take, and keeps the fastest that is right."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.session import Session
from calibration.rewrites import one_token, qdq_pairs, widen
from optimizer.backends import BuildRequest, Built, timing
from optimizer.backends.tensorrt import plans
from optimizer.backends.tensorrt.options import TensorRtOptions
from optimizer.backends.tensorrt.profiles import build_plan
from optimizer.core.tensors.comparison import distance
from optimizer.core.tensors.description import describe_model
from optimizer.runtime import InputError, OptimizeError, StepError
from optimizer.runtime.engines import cuda
from optimizer.runtime.engines.tensorrt import PlanFile, PlanRunner, load_plugins
from optimizer.runtime.engines.tensorrt_library import TensorRtLibrary, TensorRtSettings, import_tensorrt
from optimizer.runtime.tensors import spell

_MIN_SPEEDUP = 1.015
# Two runs that round alike part by about the rounding's own error. A form is right within this multiple of the
# least that any has reached, and this much more.
_ERROR_FACTOR, _ERROR_ALLOWED = 2, 0.02
_MAX_GROUPS = 6
_STEM = "the stem"
_WIDE_SCALES, _NARROW_SCALES = "fp32", "fp16"


@dataclass(frozen=True)
class _QdqForm:
    # The type of the scales, and so of the integer products' results.
    scales: str
    # The nodes whose Q/DQ is left out, each with its group's name.
    in_float: Mapping[str, str] = field(default_factory=dict)

    def apply(self, model: ir.Model) -> ir.Model:
        model = qdq_pairs.bypass_qdq(model, self.in_float) if self.in_float else model
        return qdq_pairs.with_wide_scales(model) if self.scales == _WIDE_SCALES else model


@dataclass(frozen=True)
class _PlanTrial:
    form: _QdqForm
    plan: plans.BuiltPlan
    error: float
    seconds: float


def _float_groups(model: ir.Model, shares: Mapping[str, float]) -> dict[str, list[str]]:
    """Return the readers of Q/DQ that are tried in float together: the stem, the skips, and products of each size."""
    found = defaultdict(list)
    for node in qdq_pairs.readers(model):
        weights = node.inputs[1].shape if len(node.inputs) > 1 and node.inputs[1] is not None else None
        if node.op_type == "Conv" and weights and weights[1] * graph.attribute(node, "group", 1) <= 4:
            found[_STEM].append(graph.name_of(node))
        elif node.op_type == "Conv" and graph.attribute(node, "group", 1) > 1:
            found["grouped convolutions"].append(graph.name_of(node))
        elif node.op_type in ("MatMul", "Gemm"):
            group = (
                f"products by {spell(map(str, weights or ()))}" if qdq_pairs.is_weight(node.inputs[1]) else "attention"
            )
            found[group].append(graph.name_of(node))
        elif node.name not in shares:
            found["the skips"].append(graph.name_of(node))
    return dict(islice(found.items(), _MAX_GROUPS))


class _PlanTuner:
    def __init__(self, model: ir.Model, request: BuildRequest[TensorRtOptions], file: PlanFile, folder: Path) -> None:
        self._model, self._request, self._file, self._folder = model, request, file, folder
        exact = Session(widen.widen(model, keep_rounding=False), simulate=True, optimize=False)
        self._expected = list(map(exact.run, request.samples))
        self._trials: list[_PlanTrial] = []
        self.notes: list[dict[str, Any]] = []
        self.errors: list[OptimizeError] = []

    def attempt(self, name: str, form: _QdqForm) -> None:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        try:
            plan = build_plan(form.apply(self._model), self._request, self._file, folder)
            with closing(PlanRunner(replace(self._file, path=plan.path, profiles=plan.profiles))) as runner:
                outputs = list(map(runner.run, self._request.samples))
                timer = runner.device_timer(self._request.samples[0])
                (seconds,) = timing.time_interleaved([timer], seconds=0.5, warmup=10)
        except (InputError, StepError) as error:
            self.errors.append(error)
            self.notes.append({"setting": name, "refused": str(error)[:300]})
            return
        trial = _PlanTrial(form, plan, max(map(distance, self._expected, outputs)), median(seconds))
        self._trials.append(trial)
        self.notes.append({"setting": name, "ms": trial.seconds * 1000, "relative_error": min(trial.error, 1e9)})

    @property
    def best(self) -> _PlanTrial:
        """The first trial that is right, or a later one that gains on it."""
        if not self._trials:
            raise self.errors[0]
        allowed = _ERROR_FACTOR * min(trial.error for trial in self._trials) + _ERROR_ALLOWED
        best, *others = (trial for trial in self._trials if trial.error <= allowed)
        for trial in others:
            if trial.seconds * _MIN_SPEEDUP < best.seconds and trial.error < float("inf"):
                best = trial
        return best

    def forms(self, first: _QdqForm) -> Iterator[tuple[str, _QdqForm]]:
        """Yield the forms to try, each on top of the best so far."""
        shares, groups = self._request.shares, _float_groups(self._model, self._request.shares)

        def without(group: str) -> Iterator[tuple[str, _QdqForm]]:
            base = self.best.form if self._trials else first
            in_float = {**base.in_float, **dict.fromkeys(groups.pop(group), group)}
            if sum(shares.get(name, 0) for name in in_float) <= self._request.options.max_float:
                yield f"{group} in float", replace(base, in_float=in_float)

        yield f"{first.scales} scales", first
        # A release may lack integer convolutions, of which a transformer has only its stem.
        if not self._trials and _STEM in groups:
            yield from without(_STEM)
        if first.scales == _WIDE_SCALES:
            yield f"{_NARROW_SCALES} scales", replace(self.best.form if self._trials else first, scales=_NARROW_SCALES)
        for group in list(groups):
            yield from without(group)


def _run_settings(model: ir.Model, options: TensorRtOptions, library: TensorRtLibrary) -> TensorRtSettings:
    return TensorRtSettings(
        plugins=tuple(path.name for path in options.plugins),
        version_compatible=options.version_compatible,
        int64=library.strongly_typed,
        # TensorRT for RTX goes on specialising its kernels as it runs, which a graph would undo.
        capture=options.tune and graph.has_static_flow(model) and not (library.rtx or options.plugins),
    )


def build(request: BuildRequest[TensorRtOptions]) -> Built:
    library, options = import_tensorrt(request.target.backend), request.options
    if not request.offline:
        cuda.use(request.target.index or 0)
    load_plugins(options.plugins)
    model = (options.tune and one_token.narrow(request.model)) or request.model
    settings = _run_settings(model, options, library)
    outputs = {tensor["name"]: tensor["dtype"] for tensor in describe_model(model)["outputs"]}
    file = PlanFile(Path(), library, request.target.index or 0, settings, (), outputs)
    notes: dict[str, Any] = {}
    # With FP16 scales, some releases keep an integer product's sums in FP16, where they overflow.
    chooses_scales = library.strongly_typed and qdq_pairs.has_narrow_scales(model)
    form = _QdqForm(_WIDE_SCALES if chooses_scales else "the model's")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if request.samples and qdq_pairs.readers(model) and not options.plugins:
            tuner = _PlanTuner(model, request, file, Path(scratch))
            for name, candidate in tuner.forms(form):
                tuner.attempt(name, candidate)
            form, plan, notes = tuner.best.form, tuner.best.plan, {"trials": tuner.notes}
        else:
            plan = build_plan(form.apply(model), request, file, Path(scratch))
        for path in (plan.path, *(plan.path.parent.glob(f"{plan.parsed.name}*") if options.keep_onnx else ())):
            shutil.move(path, request.folder / path.name)
    for path in options.plugins:
        shutil.copyfile(path, request.folder / path.name)
    in_float = {name: f"the build did better with {group} in float" for name, group in form.in_float.items()}
    notes = plan.notes | notes | ({"scales": form.scales} if chooses_scales else {})
    return Built(
        plans.FILE, library.name, settings, notes, profiles=plan.profiles, in_float=in_float, warnings=plan.warnings
    )
