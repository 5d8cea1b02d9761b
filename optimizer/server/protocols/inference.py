"""The Open Inference Protocol, with the models and the extensions that clients know from our Triton package."""

import json
from typing import Any, NamedTuple

import orjson
from starlette.responses import Response

from optimizer.runtime import Array, Feed, InputError, Tensor, np, packages, suggest
from optimizer.runtime.batching import batch_size
from optimizer.runtime.inference_protocol import JSON_LENGTH, datatype, read_tensors, write_tensors
from optimizer.runtime.items import Item
from optimizer.runtime.tensors import spell
from optimizer.runtime.triton_layout import ITEM, RESULT, config_type
from optimizer.server.errors import HttpError
from optimizer.server.exchange import Exchange, Handler, json_response
from optimizer.server.fields import Fields, parse_json, refuse
from optimizer.server.models import Graph, Model
from optimizer.server.protocols.predict import results_of

_VERSION = "1"
_RAW_INPUTS, _RAW_OUTPUTS = [Tensor(ITEM, "object", ("batch", "parts"))], [Tensor(RESULT, "object", ("batch", 1))]


class _Served(NamedTuple):
    name: str
    model: Model
    # None for the one that takes raw items.
    graph: Graph | None
    inputs: list[Tensor]
    outputs: list[Tensor]
    # Triton's `max_batch_size`. Unless it is 0, the first axis is the batch, and has at least one more after it.
    batch: int

    def wire_shape(self, shape: tuple[int | str, ...] | None) -> list[int]:
        sizes = [-1] if shape is None else [size if isinstance(size, int) else -1 for size in shape]
        return sizes + [1] * (1 + bool(self.batch) - len(sizes))


def _find(exchange: Exchange) -> _Served:
    name, version = (exchange.request.path_params.get(key, _VERSION) for key in ("name", "version"))
    model = exchange.use(exchange.service.catalogue.with_route(name))
    if version != _VERSION:
        raise HttpError(404, f"`{name}` has no version {version[:20]}. Ask for version {_VERSION}, or for none.")
    if (graph := model.graphs.get(name)) is None:
        return _Served(name, model, None, _RAW_INPUTS, _RAW_OUTPUTS, exchange.limits.items)
    stages, engine = graph.stages, graph.stages.graph
    batch = min(stages.most_rows, exchange.limits.items) if stages.batched and engine.definition.triton_batches else 0
    return _Served(name, model, graph, engine.inputs, engine.outputs, batch)


async def health(exchange: Exchange) -> Response:
    return json_response({"live": True, "ready": True})


async def _server_metadata(exchange: Exchange) -> Response:
    extensions = ["binary_tensor_data", "model_configuration", "classification"]
    return json_response(
        {"name": "optimize", "version": packages.installed(packages.DISTRIBUTION), "extensions": extensions}
    )


async def _index(exchange: Exchange) -> Response:
    return json_response(
        [{"name": name, "version": _VERSION, "state": "READY"} for name in exchange.service.catalogue.routes]
    )


async def _ready(exchange: Exchange) -> Response:
    return json_response({"name": _find(exchange).name, "ready": True})


async def _metadata(exchange: Exchange) -> Response:
    served = _find(exchange)
    inputs, outputs = (
        [{"name": t.name, "datatype": datatype(t.dtype), "shape": served.wire_shape(t.shape)} for t in tensors]
        for tensors in (served.inputs, served.outputs)
    )
    described = {"name": served.name, "versions": [_VERSION], "platform": "optimize"}
    return json_response(described | {"inputs": inputs, "outputs": outputs})


async def _config(exchange: Exchange) -> Response:
    served = _find(exchange)

    def port(tensor: Tensor) -> dict[str, Any]:
        dims = served.wire_shape(tensor.shape)[bool(served.batch) :]
        return {"name": tensor.name, "data_type": config_type(tensor.dtype), "dims": dims}

    described = {"name": served.name, "platform": "optimize", "backend": "optimize", "max_batch_size": served.batch}
    ports = {"input": list(map(port, served.inputs)), "output": list(map(port, served.outputs))}
    return json_response(described | ports | ({"dynamic_batching": {}} if served.batch else {}))


def _conform(served: _Served, given: Feed) -> Feed:
    """Return the inputs in the graph's own ranks, or raise."""
    names, feed = [tensor.name for tensor in served.inputs], {}
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"`{served.name}` has no input `{unknown[0][:80]}`. {suggest(unknown[0][:80], names)}")
    for tensor in served.inputs:
        if (array := given.get(tensor.name)) is None:
            raise InputError(f"the input `{tensor.name}` is missing. Add it.")
        if tensor.shape is not None and len(tensor.shape) == array.ndim - 1 <= 1 and array.shape[-1] == 1:
            array = array[..., 0]
        if datatype(array.dtype.name) != datatype(tensor.dtype) or not tensor.admits(array.shape):
            wanted = f"{datatype(tensor.dtype)} {spell(served.wire_shape(tensor.shape))}"
            raise InputError(f"`{tensor.name}` is {datatype(array.dtype.name)} {spell(array.shape)}. Give {wanted}.")
        feed[tensor.name] = array
    return feed


def _as_texts(name: str, array: Array) -> Array:
    try:
        texts = [value.decode() if isinstance(value, bytes) else value for value in array.flat]
    except UnicodeDecodeError as error:
        raise InputError(f"`{name}` is not UTF-8 text ({error}). Encode it so.") from error
    return np.array(texts, object).reshape(array.shape)


async def _run(exchange: Exchange, served: _Served, feed: Feed) -> Feed:
    if served.graph or served.model.kind == "text":
        feed = {name: _as_texts(name, array) if array.dtype == object else array for name, array in feed.items()}
    if served.graph:
        exchange.check_count(batch_size(feed) if served.graph.stages.batched else 1, "inputs")
        outputs: Feed = (await exchange.run(served.graph.stages, [Item(feed, "inputs")], served.graph.queue)).results[0]
        return {name: array.reshape(served.wire_shape(array.shape)) for name, array in outputs.items()}
    if (parts := feed[ITEM].shape[1]) != 1 and (served.model.kind != "text" or not parts):
        raise InputError(f"a row of `{ITEM}` holds {parts} files. Give each a row of its own.")
    items = exchange.items([row[0] if parts == 1 else row for row in feed[ITEM].tolist()], ITEM)
    results = results_of(await exchange.run(served.model.with_options(), items))
    return {RESULT: np.array([[json.dumps(result)] for result in results], object)}


def _classify(scores: Array, count: int, *, batched: bool) -> Array:
    """Return the best classes as Triton words them, `score:index`."""
    rows = scores.reshape(len(scores) if batched else 1, -1).astype(float)
    best = np.array([[f"{row[n]:f}:{n}" for n in np.argsort(-row, kind="stable")[:count]] for row in rows], object)
    return best if batched else best[0]


def _wanted_outputs(fields: Fields, served: _Served) -> dict[str, tuple[bool, int | None]]:
    """Return, for each output that is asked for, whether it is binary, and how many classes it is cut to."""
    parameters, names = Fields(fields.take("parameters", dict) or {}, "parameters"), [t.name for t in served.outputs]
    binary, wanted = bool(parameters.take("binary_data_output", bool)), {}
    parameters.finish()
    for number, given in enumerate(fields.take("outputs", list) or [{"name": name} for name in names]):
        output = Fields(given, place := f"outputs[{number}]")
        if (name := output.take("name", str, required=True)) not in names:
            refuse(f"{place}.name", f"is no output of `{served.name}`. {suggest(name[:80], names)}")
        own = Fields(output.take("parameters", dict) or {}, f"{place}.parameters")
        is_binary, has_scores = own.take("binary_data", bool), served.outputs[names.index(name)].dtype != "object"
        classes = own.take("classification", int, within=(0, 2**31 * has_scores))
        wanted[name] = binary if is_binary is None else is_binary, classes
        output.finish()
        own.finish()
    return wanted


async def _infer(exchange: Exchange) -> Response:
    has_graph = any(exchange.request.path_params["name"] in model.graphs for model in exchange.service.catalogue)
    body, served = memoryview(await exchange.body(tensors=has_graph)), _find(exchange)
    length, most = exchange.request.headers.get(JSON_LENGTH, str(len(body))), min(len(body), exchange.limits.body)
    if not (length.isdecimal() and len(length) < 20 and int(length) <= most):
        refuse("Inference-Header-Content-Length", f"must be the length of the body's JSON, of up to {most:,} bytes.")
    fields = Fields(parse_json(body[: int(length)]))
    reply = {"id": given} if (given := fields.take("id", str)) else {}
    wanted = _wanted_outputs(fields, served)
    feed = _conform(served, read_tensors(fields.take("inputs", list, required=True), body[int(length) :]))
    fields.finish()
    outputs = await _run(exchange, served, feed)
    chosen = {
        n: _classify(outputs[n], k, batched=bool(served.batch)) if k else outputs[n] for n, (_, k) in wanted.items()
    }
    entries, contents = write_tensors(chosen, [name for name, (binary, _) in wanted.items() if binary])
    reply |= {"model_name": served.name, "model_version": _VERSION, "parameters": {"release": served.model.digest}}
    head = orjson.dumps(reply | {"outputs": entries})
    if not contents:
        return Response(head, media_type="application/json")
    return Response(
        b"".join([head, *contents]), headers={JSON_LENGTH: str(len(head))}, media_type="application/octet-stream"
    )


_OF_A_MODEL = {"POST {}/infer": _infer, "GET {}": _metadata, "GET {}/config": _config, "GET {}/ready": _ready}
ROUTES: dict[str, Handler] = {
    **{
        route.format(model): handler
        for route, handler in _OF_A_MODEL.items()
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    },
    "GET /v2": _server_metadata,
    "POST /v2/repository/index": _index,
}
