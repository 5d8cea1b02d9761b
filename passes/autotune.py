"""For `int8`: times a model's regions in both precisions on the target, and finds the layers that gain nothing."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import onnx_ir as ir

from calibration.quantize.int8 import Quantizer
from calibration.search.regions import Regions
from optimizer.api import Context
from optimizer.backends import builder_of, timing
from optimizer.backends.engine import BuiltEngine
from optimizer.core.storage.atomic import write_text
from optimizer.core.system import tools
from optimizer.core.tensors import feeds
from optimizer.pipeline.caching.cache import TIMINGS
from optimizer.runtime import digests
from passes.build import build_trial

_SECONDS, _PROFILED_RUNS, _MAX_CUTS = 1.0, 7, 4
# A smaller speed-up can turn into a loss when a virtual machine's cores are placed otherwise.
_LEAST_SPEEDUP = 1.1
# A smaller one, over float or over another choice, may be the luck of one load, so it is timed in so many.
_SURE_SPEEDUP, _LOADS = 1.25, 3


class Autotuner:
    """The choice follows from the timings alone, which are kept for this graph's structure on this kind of machine."""

    def __init__(self, quantizer: Quantizer, context: Context[Any]) -> None:
        assert context.target is not None and context.hints is not None
        self._quantizer, self._context = quantizer, context
        self._regions = Regions(quantizer.model, quantizer.chosen, quantizer.statistics.shapes)
        described, backend = context.inputs["model"].model, context.target.definition
        # A decoder's layers are alike, and its time is that of many calls, so it is only timed whole.
        self._profile = None if described.generation else builder_of(backend).profile
        sample = next(context.data["timing"].batches(described.signature)).feed
        self._feed = feeds.typical_feed(sample, described.signature, context.profiles)
        graph = [(node.name, node.op_type) for node in self._model(quantizer.chosen).graph]
        shapes = {name: array.shape for name, array in self._feed.items()}
        host = [context.target.backend, context.target.hardware(), *map(tools.version, backend.tools)]
        self._file = context.hints / TIMINGS / f"{digests.of_value([host, graph, self._regions.kinds, shapes])}.json"
        self._timings: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            self._timings = json.loads(self._file.read_bytes())
        self._notes = context.notes["autotune"] = {"shapes": shapes, "trials": list[Any]()}

    def _model(self, chosen: Sequence[str]) -> ir.Model:
        return self._quantizer.emit(chosen) if chosen else self._context.load_model()

    @cached_property
    def _float_engine(self) -> BuiltEngine:
        """What every trial is timed against. Its folder lasts as long as the tuner."""
        self._float_folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        return build_trial(self._model([]), self._context, Path(self._float_folder.name))

    @contextmanager
    def _built(self, model: ir.Model) -> Iterator[BuiltEngine]:
        with tempfile.TemporaryDirectory(dir=self._context.workspace, ignore_cleanup_errors=True) as folder:
            yield build_trial(model, self._context, Path(folder))

    def _cached(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self._timings:
            self._timings[name] = measure()
            write_text(self._file, json.dumps(self._timings))
        return self._timings[name]

    def _time_loads(self, engines: Sequence[BuiltEngine]) -> dict[str, float]:
        with ExitStack() as stack:
            calls = [engine.timed_call(stack.enter_context(closing(engine.load())), self._feed) for engine in engines]
            first, own = timing.time_interleaved(list(map(timing.wall_clock, calls)), seconds=_SECONDS, warmup=1)
        return {"float_ms": 1000 * median(first), "speedup": median(first) / median(own)}

    def _time_whole(self, chosen: Sequence[str]) -> dict[str, float]:
        with self._built(self._model(chosen)) as own:
            found = [self._time_loads([self._float_engine, own])]
            while len(found) < _LOADS and _LEAST_SPEEDUP < found[-1]["speedup"] < _SURE_SPEEDUP:
                found.append(self._time_loads([self._float_engine, own]))
        return min(found, key=lambda times: times["speedup"])

    def _trial(self, chosen: Sequence[str]) -> dict[str, float]:
        """Return the float model's milliseconds, and the speed-up over it with the `chosen` layers in INT8."""
        found: dict[str, float] = self._cached(digests.of_value(chosen), lambda: self._time_whole(chosen))
        if (entry := found | {"layers": len(chosen)}) not in self._notes["trials"]:
            self._notes["trials"].append(entry)
        return found

    def _time_lead(self, chosen: Sequence[str], rival: Sequence[str]) -> float:
        with self._built(self._model(rival)) as theirs, self._built(self._model(chosen)) as own:
            return median(self._time_loads([theirs, own])["speedup"] for _ in range(_LOADS))

    def _beats(self, chosen: Sequence[str], rival: Sequence[str]) -> bool:
        """Whether one choice is faster than another. Close ones are timed against each other."""
        lead = self._trial(chosen)["speedup"] / self._trial(rival)["speedup"]
        if 1 + timing.NOISE < lead < _SURE_SPEEDUP:
            lead = self._cached(digests.of_value([chosen, rival]), lambda: self._time_lead(chosen, rival))
            self._notes.setdefault("leads", []).append({"layers": len(chosen), "over": len(rival), "speedup": lead})
        return lead > 1 + timing.NOISE

    def _time_kinds(self) -> dict[str, list[float]]:
        """Return the milliseconds of each kind of region, in float and in INT8."""
        assert self._profile is not None
        whole, found = self._trial(self._regions.layers), defaultdict(list)
        for chosen, total in (([], whole["float_ms"]), (self._regions.layers, whole["float_ms"] / whole["speedup"])):
            model, alike = self._model(chosen), defaultdict(list)
            with self._built(model.clone()) if chosen else nullcontext(self._float_engine) as engine:
                kernels = self._profile(engine, self._feed, _PROFILED_RUNS)
            times = self._regions.times(model, ((kernel.nodes, kernel.ms) for kernel in kernels))
            # The profiler takes time itself, and the host's speed drifts between the two profiles.
            scale = total / (sum(times.values()) or 1)
            for name, kind in self._regions.kinds.items():
                alike[kind].append(times[name] * scale)
            for kind, own in alike.items():
                found[kind].append(median(own))
        return found

    def _cuts(self, allowed: Sequence[str]) -> Iterator[list[str]]:
        """Yield choices that the regions' times favour. Timing each one tells what its conversions cost."""
        kinds = self._notes["regions"] = self._cached("regions", self._time_kinds)
        regions, total = self._regions, self._trial(self._regions.layers)["float_ms"]
        gains = {name: kinds[kind][0] - kinds[kind][1] for name, kind in regions.kinds.items()}
        conversion, best = 0.0, total * (1 - 1 / self._trial(allowed)["speedup"])
        for _ in range(_MAX_CUTS):
            chosen = regions.fastest(allowed, gains, conversion)
            promised, border = sum(gains[name] for name in chosen), regions.border(chosen)
            if not chosen or promised - conversion * border < max(best, 0) + timing.NOISE * (total - max(best, 0)):
                return
            yield chosen
            saved = total * (1 - 1 / self._trial(chosen)["speedup"])
            conversion, best = max(promised - saved, 0) / (border or 1), max(best, saved)

    def slower_layers(self) -> dict[str, str]:
        """Return those of the quantiser's layers that the fastest choice leaves in float, each with the reason."""
        allowed = [name for name in self._regions.layers if name in self._quantizer.chosen]
        best, speedup = list[str](), 1.0
        for chosen in (allowed, *(self._cuts(allowed) if self._profile else ())) if allowed else ():
            if (own := self._trial(chosen)["speedup"]) > _LEAST_SPEEDUP and (not best or self._beats(chosen, best)):
                best, speedup = chosen, own
        self._notes["speedup"] = speedup
        return {name: "timed, it gains nothing from INT8 on this target" for name in allowed if name not in best}
