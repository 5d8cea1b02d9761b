"""Opens one engine of a release, to run arrays and to predict from raw items."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from optimizer.runtime import Array, Feed, GateError, InputError, digests, generation, np, oci, suggest
from optimizer.runtime.engines import Engine, cuda, dlpack
from optimizer.runtime.engines.runners import RunnerPool, load_runner
from optimizer.runtime.items import Item, number_items
from optimizer.runtime.manifest import (
    EngineFiles,
    LaterEngine,
    ReleaseIndex,
    code_digests,
    damaged,
    engine_problems,
    pick,
    read_index,
)
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.preprocess import decoders
from optimizer.runtime.processor import Processor
from optimizer.runtime.profiles import contains, outside
from optimizer.runtime.tensors import is_on_gpu, spell


def _to_host(array: dlpack.DeviceArray) -> Array:
    from optimizer.runtime.engines import streams

    return streams.to_host(array)


class LoadedEngine:
    """A published engine, with the settings that it was validated under. Several threads may share it.

    It reads no file of its release again, so that may be replaced or removed.
    """

    def __init__(self, engine: Engine, read_processor: Callable[[], Processor], release: ReleaseIndex) -> None:
        self.job = engine.job or engine.untuned_job
        self.engine, self._read_processor, self.release = engine, read_processor, release
        # The engines that `predict` runs on this one's crops.
        self.later: list[tuple[LaterEngine, LoadedEngine]] = []
        # The settings of its preprocessing that nobody has confirmed.
        self.guessed: Sequence[str] = (release.task or {}).get("guessed", ())
        self.inputs = engine.inputs
        # Its entry in the manifest.
        self.description = dict(engine.stored)
        self._gpu = engine.gpu_index
        self._profiles = engine.profiles if engine.definition.gpu else []
        self._names = [tensor.name for tensor in self.inputs]
        self._shape_inputs = {name for profile in self._profiles for name in profile if profile[name].get("values")}
        self._checked: object = None
        with cuda.using(self._gpu):
            self.runner = RunnerPool(load_runner(replace(engine, job=self.job)), self._gpu)

    def _to_array(self, name: str, given: Any) -> Any:
        if isinstance(given, np.ndarray) or not is_on_gpu(given):
            return np.asarray(given, order="C")
        array, device = dlpack.view_of(given, name, _to_host), self._gpu
        if array.device != device:
            where = "the CPU" if device is None else f"GPU {device}"
            raise InputError(f"`{name}` is on GPU {array.device}, and the engine runs on {where}. Move it there.")
        return np.asarray(array) if name in self._shape_inputs or self.engine.generation else array

    def run(self, feed: Mapping[str, Any]) -> Feed:
        """Return the outputs for these inputs, by name. If an input is on the GPU, through DLPack, so are they."""
        if unknown := [name for name in feed if name not in self._names]:
            raise InputError(f"the engine has no input `{unknown[0]}`. {suggest(unknown[0], self._names)}")
        arrays = {name: self._to_array(name, given) for name, given in feed.items()}
        if self.engine.generation:
            arrays = generation.with_empty_cache(arrays, self.inputs)
        # The checks take a few percent of a fast engine's time, and most calls have the last one's shapes.
        if (form := [(name, a.shape, a.dtype) for name, a in arrays.items()]) != self._checked or self._shape_inputs:
            self._check_shapes(arrays)
            self._checked = form
        return self.runner.run(arrays)

    def _check_shapes(self, arrays: Feed) -> None:
        for tensor in self.inputs:
            if (array := arrays.get(tensor.name)) is None:
                raise InputError(f"the input {tensor} is missing.")
            if array.dtype.name != tensor.dtype or not tensor.admits(array.shape):
                raise InputError(f"the engine takes {tensor}, and was given {array.dtype.name}, {spell(array.shape)}.")
        if self._profiles and not any(contains(profile, arrays) for profile in self._profiles):
            raise InputError(f"{outside(arrays, self._profiles)}.")

    @cached_property
    def predictor(self) -> Predictor:
        """Made on first use, so that `run` needs nothing that reads items."""
        job = self.job
        if problem := decoders.unavailable(job.decoder):
            warnings.warn(f"Pillow decodes the images, more slowly, since {problem}", stacklevel=4)
            job = replace(job, decoder="pillow")
        own = Predictor.of_engine(self._read_processor(), self.engine, self.runner, job)
        if not self.later:
            return own
        from optimizer.runtime.predictors.chain import ChainPredictor, Stage

        return ChainPredictor.of(own, [Stage(stage.name, loaded.predictor, stage.only) for stage, loaded in self.later])

    def predict(self, items: Iterable[Any], **options: Any) -> list[Any]:
        """Return one plain JSON value for each raw item, in the form of the release's task. See `predict_iter`."""
        return list(self.predict_iter(items, **options))

    def predict_iter(
        self,
        items: Iterable[Any],
        *,
        batch_size: int | None = None,
        errors: Literal["raise", "return"] = "raise",
        top_k: Any = ...,
        as_arrays: bool = False,
        prompt_name: str | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool | None = None,
    ) -> Iterator[Any]:
        """Yield each item's result, in order, and take items only a little ahead of that.

        `batch_size` is the most items that run together. With `errors="return"`, a bad item's result is
        `{"error": "..."}`. `top_k` is how many classes a classifier gives, or None for all. With `as_arrays`, an
        embedder gives NumPy's arrays, which take an eighth of a list's memory. `prompt_name` names one of its prompts.

        A model that generates samples only at a `temperature`, among its `top_k` and `top_p` likeliest tokens. A text
        ends before the first `stop` string in it. `language`, `task` and `timestamps` are for speech.
        """
        self.runner.require_open()
        if errors not in ("raise", "return"):
            raise InputError(f"`errors` cannot be {errors!r}. {suggest(errors, ('raise', 'return'))}")
        text = {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "seed": seed,
            "stop": stop,
        }
        speech = {"language": language, "task": task, "timestamps": timestamps}
        predictor = self.predictor.with_options(
            batch_size=batch_size, top_k=top_k, as_arrays=as_arrays, prompt_name=prompt_name, **text, **speech
        )
        outcomes = predictor.predict(number_items(items, self.inputs), live=not hasattr(items, "__len__"))
        return _results(outcomes, raises=errors == "raise")

    def stream(self, item: Any, **options: Any) -> Generator[str, None, None]:
        """Yield one item's text in pieces, as it is written. Joined, they are what `predict` gives with these options.

        Closing the generator ends the work.
        """
        self.runner.require_open()
        if options.get("timestamps"):
            raise InputError("`stream` yields only text. For `timestamps`, call `predict`.")
        return self.predictor.with_options(**options).stream(Item(item, "the item"))

    def close(self) -> None:
        self.runner.close()
        for _, loaded in self.later:
            loaded.close()
        # It may hold a decoder's memory on the GPU.
        vars(self).pop("predictor", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _results(outcomes: Generator[Any, None, None], *, raises: bool) -> Iterator[Any]:
    with closing(outcomes):
        for outcome in outcomes:
            if raises and isinstance(outcome, InputError):
                raise outcome
            yield {"error": str(outcome)} if isinstance(outcome, InputError) else outcome


def _no_processor() -> Processor:
    raise InputError(
        "this release holds no preprocessing, since an earlier version of optimize wrote it. "
        "Run its recipe again, or give prepared arrays to `optimizer.load(folder).run`."
    )


def _untrusted() -> Processor:
    raise InputError(
        "this release decodes with a Python function of its own, which could do anything here. Check who signed it "
        "with `public_key` (`--key`), or pass `trust_code=True` (`--trust-code`)."
    )


def _processor_reader(root: Path, engine: EngineFiles, *, trusted: bool) -> Callable[[], Processor]:
    """Read the files of the engine's task now, and return a function that parses those very bytes."""
    if engine.task is None:
        return _no_processor
    if not trusted and code_digests(engine.files):
        return _untrusted
    prefix = f"{engine.task}/"
    files = {name: (root / name).read_bytes() for name in engine.files if name.startswith(prefix)}
    if changed := [name for name, content in files.items() if digests.of_bytes(content) != engine.files[name]]:
        raise GateError(f"{root}: {changed[0]} changed while it was being loaded. Load the release again.")
    return partial(Processor.from_files, {name.removeprefix(prefix): files[name] for name in files}, root / engine.task)


def _checked_entry(root: Path, index: ReleaseIndex, engine: EngineFiles, *, allow_unvalidated: bool) -> dict[str, Any]:
    entry: dict[str, Any] = index.stored["engines"][number := index.engines.index(engine)]
    try:
        problems = engine_problems(root, entry)
    except ValueError as error:
        raise damaged(root, f"engines[{number}].{error}") from error
    if problems:
        raise GateError(f"{root}: {'; '.join(problems)}. Copy or build the release again.")
    if engine.status != "validated" and not allow_unvalidated:
        raise GateError(
            f"{engine.id} has not been validated. Run `optimize verify {root} --run --out DIR` on this host, "
            "or pass `allow_unvalidated=True` (`--allow-unvalidated` to `optimize predict`)."
        )
    return entry


def _in_clear(
    root: Path, index: ReleaseIndex, engine: EngineFiles, key: str | PathLike[str] | None
) -> AbstractContextManager[Path]:
    if not index.encryption and key is None:
        return nullcontext(root)
    from optimizer.runtime.encryption import decrypted, matching_key

    secret = matching_key(root, index.encryption.get("key_id", "") if index.encryption else None, key)
    return decrypted(root, engine.files, secret) if secret else nullcontext(root)


def load(
    folder: str | PathLike[str],
    name: str | None,
    *,
    allow_unvalidated: bool,
    key: str | PathLike[str] | None,
    public_key: str | PathLike[str] | None,
    trust_code: bool,
) -> LoadedEngine:
    """Open the engine `name` of the release in a folder or an OCI layout on this host."""
    root = oci.unpack(Path(folder)).absolute()
    index = read_index(root)
    if public_key is not None:
        from optimizer.runtime.signatures import signature_problem

        if problem := signature_problem(root, index.content, Path(public_key)):
            raise GateError(f"{folder}: {problem}. Load a release that the key's holder has signed.")

    def open_engine(files: EngineFiles, streams: int | None = None) -> LoadedEngine:
        entry = _checked_entry(root, index, files, allow_unvalidated=allow_unvalidated)
        read_processor = _processor_reader(root, files, trusted=trust_code or public_key is not None)
        with _in_clear(root, index, files, key) as clear:
            engine = Engine.at((clear / str(files.path)).parent, entry)
            if streams:
                engine = replace(engine, job=replace(engine.job or engine.untuned_crop_job, streams=streams))
            return LoadedEngine(engine, read_processor, index)

    with ExitStack() as opened:
        first = opened.enter_context(open_engine(chosen := pick(index.engines, name)))
        for stage in chosen.stages:
            own = next(engine for engine in index.engines if engine.id == stage.engine)
            first.later.append((stage, open_engine(own, first.job.streams)))
        opened.pop_all()
    return first
