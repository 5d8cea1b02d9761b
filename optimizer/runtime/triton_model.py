"""Runs inside Triton's Python backend: `predict`, with the engine behind a call to its own model in that server."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as server

from optimizer.runtime import Array, EngineError, Feed, InputError
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.engines.runners import join_stages
from optimizer.runtime.items import Item
from optimizer.runtime.job import JobSettings
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.processor import Processor
from optimizer.runtime.served_runner import ModelError, ServedRunner
from optimizer.runtime.triton_layout import ITEM, RESULT, SERVED, TASK_FOLDER, Served, ServedGraph


def _call_model(model: str, outputs: list[str], feed: Feed) -> Feed:
    response = server.InferenceRequest(
        model_name=model,
        requested_output_names=outputs,
        inputs=[server.Tensor(name, array) for name, array in feed.items()],
        preferred_memory=server.PreferredMemory(server.TRITONSERVER_MEMORY_CPU, 0),
    ).exec()
    if response.has_error():
        raise ModelError(response.error().message())
    return {name: server.get_output_tensor_by_name(response, name).as_numpy().copy() for name in outputs}


def _graph_runner(graph: Engine, served: ServedGraph) -> Runner:
    return ServedRunner(graph, served, partial(_call_model, served.model, [tensor.name for tensor in graph.outputs]))


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder = Path(arguments["model_repository"], arguments["model_version"])
        served = Served.from_json(json.loads((folder / SERVED).read_bytes()))
        engine = Engine.at(folder, served.engine)
        models = {graph.folder: model for graph, model in zip(engine.stages, served.graphs, strict=True)}
        runner = join_stages(engine, lambda graph: _graph_runner(graph, models[graph.folder]))
        self._predictor = Predictor.of_engine(
            Processor.load(folder / TASK_FOLDER), engine, runner, JobSettings(tokens=4096)
        )

    def _read_item(self, parts: Array) -> Any:
        """Return a row as an item. A client's bytes are a file's content, and never its name."""
        if self._predictor.processor.preprocessor.kind == "text":
            try:
                texts = [part.decode() for part in parts]
            except UnicodeDecodeError as error:
                raise InputError(f"`{ITEM}` is not UTF-8 text ({error}).") from error
            return texts[0] if len(texts) == 1 else texts
        if len(parts) != 1:
            raise InputError(f"a row of `{ITEM}` holds {len(parts)} files. Give each a row of its own.")
        return bytes(parts[0])

    def execute(self, requests: list[Any]) -> list[Any]:
        batches = [server.get_input_tensor_by_name(request, ITEM).as_numpy() for request in requests]
        try:
            items = [Item(self._read_item(row), f"{ITEM}[{n}]") for batch in batches for n, row in enumerate(batch)]
            found = list(self._predictor.predict(items))
            if bad := next((outcome for outcome in found if isinstance(outcome, InputError)), None):
                raise bad
            results = np.array([[json.dumps(result).encode()] for result in found], object)
        except EngineError as error:
            return [server.InferenceResponse([], server.TritonError(str(error))) for _ in requests]
        except InputError as error:
            if len(requests) > 1:
                # A bad request must not fail those that share its batch.
                return [response for request in requests for response in self.execute([request])]
            return [server.InferenceResponse([], server.TritonError(str(error), server.TritonError.INVALID_ARG))]
        shares = np.split(results, np.cumsum(list(map(len, batches)))[:-1])
        return [server.InferenceResponse([server.Tensor(RESULT, share)]) for share in shares]
