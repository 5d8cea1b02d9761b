"""One release as it is served: checked, loaded, warm, and behind its queues."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from optimizer.runtime import Feed, GateError, InputError, loading, np, oci
from optimizer.runtime.engines import Engine
from optimizer.runtime.items import Item
from optimizer.runtime.made_up_items import made_up_items
from optimizer.runtime.manifest import mismatches
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.predictors.speech import SpeechPredictor
from optimizer.runtime.predictors.text import TextPredictor
from optimizer.runtime.queues import RequestQueue
from optimizer.runtime.queues.tensors import TensorStages
from optimizer.runtime.queues.texts import TextQueue
from optimizer.runtime.triton_layout import model_names
from optimizer.server import ServerOptions
from optimizer.server.errors import HttpError
from optimizer.server.items import SizeCheck
from optimizer.server.metrics import Metrics


class Graph(NamedTuple):
    """What the Open Inference Protocol calls a model."""

    stages: TensorStages
    queue: RequestQueue


def _typical_feed(graph: Engine) -> Feed | None:
    """Return ones in the graph's typical shapes. None where an input's values are a shape, which ones need not be."""
    spans = graph.profiles[0] if graph.profiles else {}
    if graph.generation or any(span.get("values") for span in spans.values()):
        return None
    feed = {}
    for tensor in graph.inputs:
        least = tensor.accepted or [size if isinstance(size, int) else 1 for size in tensor.shape or ()]
        shape = spans[tensor.name]["opt"] if tensor.name in spans else least
        feed[tensor.name] = np.full(shape, "1" if tensor.dtype == "object" else 1, tensor.dtype)
    return feed


def _warm_graph(stages: TensorStages) -> None:
    """Run it alone, and as one of several streams. The model may refuse such inputs."""
    if (feed := _typical_feed(stages.graph)) and not isinstance(item := stages.read([Item(feed, "")])[0], InputError):
        for crowded in (False, True):
            with suppress(InputError):
                stages.run(stages.group({0: item})[0], {0: item}, crowded=crowded, stopped=lambda: False)


def _warm_job(predictor: Predictor) -> None:
    """Run made-up items. A GPU prepares for each size of batch, and takes many runs' time for that."""
    if predictor.generation:
        predictor = predictor.with_options(max_new_tokens=2)
    items = [Item(value, "") for value in made_up_items(predictor.processor, 1)]
    for power in range(predictor.largest_batch.bit_length() if predictor.job.pad_batches else 1):
        list(predictor.predict(items * 2**power))


class Model:
    """Only the event loop changes it, once it is made."""

    def __init__(self, folder: Path, options: ServerOptions, metrics: Metrics) -> None:
        # How many requests hold it.
        self.users, self.folder = 0, folder
        root, keys = oci.unpack(folder), {"key": options.decrypt, "public_key": options.public_key}
        with ExitStack() as opened:
            loaded = loading.load(
                root, options.engine, allow_unvalidated=options.allow_unvalidated, trust_code=options.trust_code, **keys
            )
            self._loaded, release = opened.enter_context(loaded), loaded.release
            # Loading has checked the engine's own. A copy may leave out the others.
            files = {
                n: d for n, d in release.files.items() if n not in loaded.description["files"] and (root / n).exists()
            }
            if problems := mismatches(root, files):
                raise GateError(f"{folder}: {'; '.join(problems)}. Copy or build the release again.")
            self.name, self.digest = release.name, release.digest
            self.engine_id, self.created = str(loaded.description["id"]), str(release.stored["created"])
            count = metrics.batch_size.labels(self.name).observe
            self.graphs = self._open_graphs(count, opened)
            self.queue = self._open_job(options, count, opened) if loaded.description.get("task") else None
            self.close = opened.pop_all().close
        # Requests with equal options get the same predictor, and so share batches.
        self._with_options = lru_cache(64, typed=True)(self._configure)

    def _open_graphs(self, count: Callable[[int], None], opened: ExitStack) -> dict[str, Graph]:
        graphs, later = {}, {f"{self.name}-{stage.name}": loaded for stage, loaded in self._loaded.later}
        for own, loaded in ({self.name: self._loaded} | later).items():
            names = model_names(loaded.engine, own)
            for name, graph, runner in zip(names, loaded.engine.stages, loaded.runner.stages, strict=True):
                _warm_graph(stages := TensorStages(graph, runner, loaded.job))
                graphs[name] = Graph(stages, RequestQueue(stages, lambda feed: None, count))
                opened.callback(graphs[name].queue.close)
        return graphs

    def _open_job(self, options: ServerOptions, count: Callable[[int], None], opened: ExitStack) -> RequestQueue:
        predictor = self._loaded.predictor
        _warm_job(predictor)
        check, task = SizeCheck(predictor, options.limits), predictor.processor.task
        if isinstance(predictor, TextPredictor) and not isinstance(predictor, SpeechPredictor) and task.generates:
            queue: RequestQueue = TextQueue(predictor, check, count)
        else:
            queue = RequestQueue(predictor, check, count)
        opened.callback(queue.close)
        return queue

    @property
    def depth(self) -> int:
        return sum(queue.depth for queue in (self.queue, *(graph.queue for graph in self.graphs.values())) if queue)

    @property
    def predictor(self) -> Predictor:
        if self.queue is None:
            raise HttpError(400, f"`{self.name}` holds no preprocessing. Send it tensors, under /v2/models.")
        return self._loaded.predictor

    @property
    def task(self) -> str | None:
        return self.predictor.processor.task.name if self.queue else None

    @property
    def kind(self) -> str:
        """What it takes: arrays, images, audio or text."""
        return self.predictor.processor.preprocessor.kind

    def _configure(self, usual_tokens: int | None = None, **options: Any) -> Predictor:
        predictor = self.predictor.with_options(**options)
        if usual_tokens and isinstance(predictor, TextPredictor):
            return replace(predictor, usual_tokens=usual_tokens)
        return predictor

    def with_options(self, **options: Any) -> Predictor:
        """Return its predictor under the options of `predict`. Those that are None are left out."""
        return self._with_options(**{name: value for name, value in options.items() if value is not None})
