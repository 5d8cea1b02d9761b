"""`/predict/NAME`: any release's items, and what `predict` gives for them."""

import re
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from optimizer.runtime import queues
from optimizer.runtime.queues.texts import Written
from optimizer.server.errors import HttpError
from optimizer.server.exchange import Exchange, json_response
from optimizer.server.fields import Fields, parse_json
from optimizer.server.models import Model
from optimizer.server.protocols.forms import is_form, read_form
from optimizer.server.protocols.openai_text import read_stops

_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*{\s*"')
_OPTIONS = {
    "max_new_tokens": int,
    "temperature": float,
    "top_p": float,
    "seed": int,
    "prompt_name": str,
    "language": str,
    "task": str,
    "timestamps": bool,
}


def results_of(request: queues.Request) -> list[Any]:
    return [result.text if isinstance(result, Written) else result for result in request.ordered]


def _query(exchange: Exchange) -> dict[str, Any]:
    """Return the URL's parameters. Those that are no texts are written as in JSON."""
    found: dict[str, Any] = dict(exchange.request.query_params) if exchange.request.scope["query_string"] else {}
    for name in (name for name in found if _OPTIONS.get(name) is not str and name != "stop"):
        with suppress(HttpError):
            found[name] = parse_json(found[name].encode())
    return found


async def _given(exchange: Exchange, body: bytes, model: Model) -> dict[str, Any]:
    """Return the body as JSON has it. Unless told, `curl` calls all that it sends a form, and `fetch` plain text."""
    if is_form(exchange):
        return {"items": [value for _, value in await read_form(exchange, body)]}
    is_json = exchange.request.headers.get("content-type", "").lower().startswith("application/json")
    if not (is_json or _OBJECT.match(body)):
        return {"items": [body]}
    if not isinstance(given := parse_json(body), dict):
        raise HttpError(400, f'the body must be {{"items": [...]}}, or one item of {model.kind} that is not JSON.')
    return given


async def predict(exchange: Exchange) -> Response:
    body = await exchange.body()
    model = exchange.use(exchange.service.catalogue.named(exchange.request.path_params["name"]))
    if not body:
        raise HttpError(400, 'the body is empty. Send {"items": [...]}, or a file\'s content.')
    fields = Fields(_query(exchange) | await _given(exchange, body, model))
    items, top_k = exchange.items(fields.take("items", list, required=True), "items"), fields.take("top_k", int, str)
    options = {name: fields.take(name, kind) for name, kind in _OPTIONS.items()}
    predictor = model.with_options(top_k=2**31 if top_k == "all" else top_k, stop=read_stops(fields), **options)
    fields.finish()
    return json_response({"results": results_of(await exchange.run(predictor, items))})
