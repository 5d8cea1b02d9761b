"""`tune`: the settings under which `predict` runs the whole job fastest. A faster decoder has to pass the gates."""

from __future__ import annotations

import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from pydantic import Field, PositiveFloat, PositiveInt

from optimizer.api import Artifact, Context, Options, Pass, Setting, Uses, Verdict
from optimizer.backends import jobs
from optimizer.backends.jobs import LoadedJob
from optimizer.core.options import usercode
from optimizer.data.raw import RawDataSet
from optimizer.runtime import Feed, InputError, SetupError, Tensor, np
from optimizer.runtime.cpu import cores
from optimizer.runtime.job import MAX_STREAMS, MAX_THREADS, ImageDecoder, JobSettings, length_buckets
from optimizer.runtime.preprocess import decoders
from optimizer.runtime.preprocess.images import ImagePreprocessor, image_input
from optimizer.runtime.preprocess.jpeg import read_jpeg, with_stray_markers
from optimizer.runtime.profiles import narrow_inputs
from passes import parity
from passes.parity import ParityOptions

_VERDICT = "verdict.json"
_MIN_GAIN = 1.05
_GIVEN = ("batch_size", "tokens", "streams", "threads")


class TuneOptions(Options):
    batch_size: PositiveInt | None = None
    """The most items in a batch, where the profiles allow it. This and the next four are measured unless given."""
    tokens: PositiveInt | None = None
    """The most tokens in a batch of texts."""
    streams: int | None = Field(None, ge=1, le=MAX_STREAMS)
    """How many batches run at once. On a CPU, they divide its cores between them."""
    threads: PositiveInt | None = None
    """How many threads read items."""
    decoder: ImageDecoder | None = None
    """What decodes and resizes JPEGs. One that is given and fails the gates fails the run."""
    time_limit: PositiveFloat = 30
    """Seconds after which no further setting is tried. Judging a decoder comes on top."""
    gates: ParityOptions | None = None
    """What a decoder is judged by, with the keys of `parity`. The default is the engine's own `parity`."""


@dataclass(frozen=True)
class TuneFacts:
    # The engine has other `parity` entries than the one that would judge a decoder.
    other_gates: bool
    # These two are here to be part of the key.
    cores: int
    # The version of each package of a decoder, or None if it is missing.
    decoders: dict[str, str | None]


def inherit(options: TuneOptions, gate: ParityOptions) -> TuneOptions:
    return options if options.gates else options.model_copy(update={"gates": gate})


def prepare(options: TuneOptions, setting: Setting) -> Uses:
    gates = options.gates or ParityOptions()
    data = setting.data[setting.data_set(gates.data)]
    if not isinstance(data, RawDataSet):
        raise InputError(f"it times raw items, and data.{gates.data} has none. Give it images, audio or text.")
    if stray := [
        key for key, kind in (("decoder", "images"), ("tokens", "text")) if getattr(options, key) and data.kind != kind
    ]:
        raise InputError(f"`{stray[0]}` is not for {data.kind}. Remove it.")
    uses = parity.prepare(gates, setting)
    packages = {
        each.name: each.version() for own in decoders.PACKAGES.values() for each in own if data.kind == "images"
    }
    implied = {kind: step for kind, step in uses.implied.items() if kind in ("reference", "task")}
    own = setting.engine_uses(validation=gates.data, timed=setting.job_data)
    return replace(own, implied=implied, facts=TuneFacts(setting.accuracy_gates > 1, cores(), packages), alone=True)


def _powers(base: int, most: int) -> list[int]:
    """Return the powers of `base` below `most`, and that."""
    return [*(base**power for power in range(most.bit_length()) if base**power < most), most]


class _Tuner:
    """Changes one setting at a time, and keeps what is faster."""

    def __init__(self, loaded: LoadedJob, options: TuneOptions) -> None:
        self._loaded, self._gpu = loaded, loaded.engine.definition.gpu
        self._given = {name: value for name in _GIVEN if (value := getattr(options, name))}
        self._time_left = options.time_limit
        self.best = replace(loaded.engine.untuned_job, **self._given)
        self.best = replace(self.best, batch_size=loaded.predictor(self.best).largest_batch)
        self._count = 0
        self.trials: list[dict[str, Any]] = []

    def faster(self, name: str, values: Sequence[Any]) -> list[tuple[JobSettings, float]]:
        """Return the settings with each value that is faster, and by how much. The fastest is first."""
        start, changes = time.monotonic(), [{name: value} for value in values if value != getattr(self.best, name)]
        if not changes or self._time_left <= 0 or name in self._given:
            return []
        others = [replace(self.best, **change) for change in changes]
        self._count = self._count or self._loaded.run_size(self.best)
        count = max(self._count, *(job.streams * min(job.batch_size, 8) for job in (self.best, *others)))
        timed = jobs.time_jobs([self._loaded.call(job, count) for job in (self.best, *others)], count, None)
        rates = list(map(jobs.items_per_second, timed))
        tried = (getattr(job, name) for job in (self.best, *others))
        shown = (len(value) if isinstance(value, tuple) else value for value in tried)
        self.trials.append({"setting": name, "items_per_second": dict(zip(map(str, shown), rates, strict=True))})
        self._time_left -= time.monotonic() - start
        gains = ((job, rate / rates[0]) for job, rate in zip(others, rates[1:], strict=True))
        return sorted((found for found in gains if found[1] >= _MIN_GAIN), key=lambda found: -found[1])

    def adopt(self, job: JobSettings) -> None:
        self.best, self._count = job, 0

    def _choices(self) -> Iterator[tuple[str, Sequence[Any]]]:
        kind, largest = self._loaded.processor.preprocessor.kind, self.best.batch_size
        if self._gpu and kind != "text":
            yield "threads", _powers(2, min(cores(), 4 if self.best.decoder == "nvjpeg" else MAX_THREADS))
        yield "streams", (2, 4, 6) if self._gpu else _powers(2, min(cores(), MAX_STREAMS))
        if kind == "text":
            yield "tokens", (8192, 16384, 32768) if self._gpu else (256, 1024, 4096)
            yield "buckets", [length_buckets(steps) for steps in (2, 4) if self._gpu]
        else:
            yield "batch_size", _powers(2, largest)[-2:] if self._gpu else _powers(4, largest)

    def search(self) -> None:
        for name, values in self._choices():
            for job, _ in self.faster(name, values)[:1]:
                self.adopt(job)


def _jpeg_shrinks(loaded: LoadedJob, data: RawDataSet) -> list[float]:
    """Return how much each image of the gates' data is shrunk. Empty unless faster decoders would read most of them."""
    preprocessor, items = cast("ImagePreprocessor", loaded.processor.preprocessor), data.some_items(sys.maxsize)
    tensor = cast("Tensor", image_input(narrow_inputs(loaded.engine.inputs, loaded.engine.profiles)))
    sizes = [jpeg.upright_size for jpeg in map(read_jpeg, items) if jpeg and not with_stray_markers([jpeg])]
    shrinks = [max(np.divide(size, preprocessor.target_size(*size, tensor))) for size in sizes]
    return shrinks if 2 * len(shrinks) > len(items) else []


def _judge_decoder(job: JobSettings, gates: ParityOptions, loaded: LoadedJob, context: Context[TuneFacts]) -> Verdict:
    """Return the gates' verdict on the engine behind this decoder. It has none if the pixels are Pillow's own."""
    engine, data = loaded.engine, cast("RawDataSet", context.data["validation"])
    with tempfile.TemporaryDirectory() as folder:
        recording = parity.open_recording(gates, context.inputs, Path(folder))
        inputs, fast = recording.reference.inputs, jobs.with_decoder(data, job, engine)

        def feeds(source: RawDataSet = fast) -> Iterator[Feed]:
            return (batch.feed for batch in source.batches(inputs))

        pairs = zip(feeds(), feeds(data), strict=True)
        if all(np.array_equal(ours[name], theirs[name]) for ours, theirs in pairs for name in theirs):
            return Verdict([])
        recording.record(parity.variants(engine, loaded.runner), feeds, corners=False)
        context.reusable = not usercode.named_in(gates)
        found = recording.verdict()
    judged = [replace(gate, failure=f"with {job.decoder}'s pixels, {gate.failure}") for gate in found.gates]
    return Verdict(judged, {key: value for key, value in found.measured.items() if key != "changed"})


def _choose_decoder(options: TuneOptions, tuner: _Tuner, loaded: LoadedJob, context: Context[TuneFacts]) -> Verdict:
    """Give the tuner the fastest decoder that passes the gates, and return their verdict on it."""
    engine, gates = loaded.engine, options.gates or ParityOptions()
    inputs = narrow_inputs(engine.inputs, engine.profiles)
    suitable = decoders.suitable(loaded.processor.preprocessor, inputs, gpu=engine.definition.gpu)
    if options.decoder not in (None, "pillow", *suitable):
        raise InputError(f"{options.decoder} cannot do this preprocessing for this engine. Remove `decoder`.")
    if options.decoder == "pillow" or not suitable:
        return Verdict([])
    if not (shrinks := _jpeg_shrinks(loaded, cast("RawDataSet", context.data["validation"]))):
        if options.decoder:
            raise InputError(f"no gate can judge {options.decoder}. Validate on JPEGs, or remove `decoder`.")
        return Verdict([])
    tuner.adopt(replace(tuner.best, max_shrink=float(2 ** max(math.ceil(math.log2(max(shrinks))), 0))))
    if options.decoder:
        if problem := decoders.unavailable(options.decoder):
            raise SetupError(f"the decoder {problem}")
        tuner.adopt(replace(tuner.best, decoder=options.decoder))
        return _judge_decoder(tuner.best, gates, loaded, context)
    caveats = []
    if "nvjpeg" in suitable and (problem := decoders.unavailable("nvjpeg")):
        caveats.append(f"JPEGs are decoded on the CPU, since {problem}")
    for job, gain in tuner.faster("decoder", [name for name in suitable if not decoders.unavailable(name)]):
        verdict = _judge_decoder(job, gates, loaded, context)
        if verdict.passed and not (verdict.gates and context.facts.other_gates):
            tuner.adopt(job)
            return replace(verdict, caveats=caveats)
        failures = (gate.failure.removesuffix(".") for gate in verdict.gates if not gate.passed)
        failure = next(
            failures, f"only one `parity` entry can judge it. To take it on that, write `decoder: {job.decoder}`"
        )
        caveats.append(f"the job would be {gain:.2f}x as fast with {job.decoder}, which is not used: {failure}")
    return Verdict([], caveats=caveats)


def run(options: TuneOptions, context: Context[TuneFacts]) -> None:
    engine, processor = context.inputs["engine"].engine, context.processor
    with jobs.load_job(engine, processor, cast("RawDataSet", context.data["timed"])) as loaded:
        tuner = _Tuner(loaded, options)
        verdict = Verdict([])
        try:
            verdict = _choose_decoder(options, tuner, loaded, context)
            # A text takes as long as the model goes on with it, which no short run can time.
            if not engine.generation:
                tuner.search()
        except jobs.JobError as error:
            context.warnings.append(str(error))
    processor.save(context.output("job"))
    context.describe("job", job=tuner.best.to_json())
    verdict = replace(verdict, measured=verdict.measured | {"job": tuner.best.to_json()})
    context.describe("gate")
    (context.output("gate") / _VERDICT).write_text(json.dumps(verdict.to_json()), encoding="utf-8")
    context.notes["trials"] = tuner.trials


def judge(options: TuneOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    return Verdict.from_json(json.loads((artifacts["gate"].folder / _VERDICT).read_bytes()))


PASS = Pass(
    TuneOptions,
    run,
    takes=("engine",),
    may_take=("fold",),
    gives=("gate", "job"),
    prepare=prepare,
    inherit=inherit,
    judge=judge,
)
