"""The models that are served, and their replacement when a folder is published again."""

import asyncio
import ctypes
import gc
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path

from optimizer.runtime import InputError, digests, suggest
from optimizer.runtime.manifest import MANIFEST, read_index
from optimizer.runtime.triton_layout import RAW
from optimizer.server import ServerOptions
from optimizer.server.errors import HttpError, log
from optimizer.server.metrics import Metrics
from optimizer.server.models import Model

# A folder is looked at so often, and is loaded once it has not changed between two looks.
_POLL_SECONDS = 0.5


def _stamps(folder: Path) -> dict[Path, digests.Stamp | None]:
    return {path: digests.stamp(path) for path in digests.files_in(folder)}


def _give_memory_back() -> None:
    """A closed model's objects refer to each other, and glibc would keep the memory that they held."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _routes(model: Model) -> list[str]:
    return [*model.graphs, *[model.name + RAW] * bool(model.queue)]


class Catalogue:
    def __init__(self, folders: Sequence[Path], options: ServerOptions, metrics: Metrics) -> None:
        self._options, self._metrics = options, metrics
        self._models: dict[str, Model] = {}
        # By model: the state of its folder when that was last loaded, or refused.
        self._tried = {}
        for folder in folders:
            stamps, model = _stamps(folder), Model(folder, options, metrics)
            if rival := next((other for other in self if set(_routes(other)) & set(_routes(model))), None):
                raise InputError(f"{rival.folder} and {folder} both serve `{model.name}`. Change one recipe's `name`.")
            self._tried[model.name] = stamps
            self._put(model)

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    @property
    def sole(self) -> Model | None:
        return next(iter(self)) if len(self._models) == 1 else None

    def named(self, name: str) -> Model:
        if name not in self._models:
            raise self._unknown(name, list(self._models))
        return self._models[name]

    def with_route(self, name: str) -> Model:
        """Return the one that has a model of this name in the Open Inference Protocol."""
        if (model := next((model for model in self if name in _routes(model)), None)) is None:
            raise self._unknown(name, self.routes)
        return model

    @property
    def routes(self) -> list[str]:
        return [name for model in self for name in _routes(model)]

    @staticmethod
    def _unknown(name: str, known: list[str]) -> HttpError:
        message = f"there is no model `{name[:80]}`. {suggest(name[:80], known)}"
        return HttpError(404, message, "model_not_found", "model")

    def _put(self, model: Model) -> None:
        if old := self._models.get(model.name):
            self._metrics.release.remove(old.name, old.digest)
        self._models[model.name] = model
        self._metrics.release.labels(model.name, model.digest).set(1)
        self._metrics.queue_depth.labels(model.name).set_function(lambda: model.depth)
        log.info("%s: serving %s from %s, release %s", model.name, model.engine_id, model.folder, model.digest)

    def _load_successor(self, name: str) -> Model | None:
        # A pool's thread may keep its arguments until after the collection, so the old model is not one of them.
        old = self._models[name]
        if (old.folder / MANIFEST).is_file() and read_index(old.folder).digest == old.digest:
            return None
        if (new := Model(old.folder, self._options, self._metrics)).name != name:
            new.close()
            raise InputError(f"it is named `{new.name}`, which no client asks for. Restart the server to take it.")
        return new

    async def _replace(self, old: Model) -> None:
        try:
            if (new := await asyncio.to_thread(self._load_successor, old.name)) is None:
                return
        except Exception as error:
            self._metrics.reloads.labels(old.name, "refused").inc()
            log.warning("warning: %s keeps release %s, and does not take the new one: %s", old.name, old.digest, error)
            return
        self._put(new)
        self._metrics.reloads.labels(old.name, "taken").inc()
        while old.users:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(old.close)

    async def watch(self, name: str) -> None:
        """Follow a model's folder, until this is cancelled."""
        before = self._tried[name]
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            now = await asyncio.to_thread(_stamps, self._models[name].folder)
            if now == before != self._tried[name]:
                self._tried[name] = now
                await self._replace(self._models[name])
                await asyncio.to_thread(_give_memory_back)
            before = now
