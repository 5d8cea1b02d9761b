"""OpenAI's routes for models and embeddings."""

import base64
from datetime import datetime
from typing import Any

from starlette.responses import Response

from optimizer.runtime import np
from optimizer.server.errors import HttpError
from optimizer.server.exchange import Exchange, json_response
from optimizer.server.fields import Fields, refuse
from optimizer.server.models import Model


def use_model(exchange: Exchange, fields: Fields, *tasks: str) -> Model:
    return exchange.use(exchange.service.catalogue.named(fields.take("model", str, required=True)), *tasks)


def read_texts(fields: Fields, name: str) -> list[str]:
    given = fields.take(name, str, list, required=True)
    texts: list[str] = [given] if isinstance(given, str) else given
    if not all(isinstance(text, str) for text in texts):
        refuse(name, "must be a text or a list of texts. Token numbers would be of another tokenizer than the model's.")
    return texts


def _describe(model: Model) -> dict[str, Any]:
    created = int(datetime.fromisoformat(model.created).timestamp())
    found = {"id": model.name, "object": "model", "created": created, "owned_by": "optimize", "release": model.digest}
    if not model.queue:
        return found
    task, preprocessor = model.predictor.processor.task, model.predictor.processor.preprocessor
    pairs = task.name == "question-answering" or 1 not in task.text_counts
    chats = bool(getattr(preprocessor, "chat_template", None))
    return found | {"task": task.name, "items": model.kind, "pairs": pairs, "chats": chats}


async def models(exchange: Exchange) -> Response:
    return json_response({"object": "list", "data": list(map(_describe, exchange.service.catalogue))})


async def model(exchange: Exchange) -> Response:
    return json_response(
        _describe(exchange.use(exchange.service.catalogue.named(exchange.request.path_params["name"])))
    )


async def embeddings(exchange: Exchange) -> Response:
    fields = await exchange.fields()
    model = use_model(exchange, fields, "embedding")
    if "" in (texts := read_texts(fields, "input")):
        refuse("input", f"has an empty text at {texts.index('')}. Remove it.")
    encoding, dimensions = fields.choose("encoding_format", "float", "base64"), fields.take("dimensions", int)
    fields.take("user", str)
    predictor = model.with_options(as_arrays=True, prompt_name=fields.take("prompt_name", str))
    fields.finish()
    request = await exchange.run(predictor, exchange.items(texts, "input"))
    vectors = np.array(request.ordered, "<f4")
    if dimensions not in (None, size := vectors.shape[1]):
        refuse("dimensions", f"is {dimensions}, and the release was validated with all its {size}. Leave it out.")
    if not np.isfinite(vectors).all():
        raise HttpError(400, "the model gives NaN or infinity for an `input`. Remove that one.", parameter="input")
    values = [base64.b64encode(row.data).decode() for row in vectors] if encoding == "base64" else vectors.tolist()
    data = [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]
    usage = {"prompt_tokens": request.tokens, "total_tokens": request.tokens}
    return json_response({"object": "list", "data": data, "model": model.name, "usage": usage})
