"""Cohere's route for reranking, in both its versions."""

import uuid
from typing import Any

from starlette.responses import Response

from optimizer.runtime import np
from optimizer.runtime.activations import sigmoid
from optimizer.server.errors import HttpError
from optimizer.server.exchange import Exchange, json_response
from optimizer.server.fields import refuse
from optimizer.server.models import Model


def _find_model(exchange: Exchange, name: str | None) -> Model:
    rerankers = [model for model in exchange.service.catalogue if model.task == "reranking"]
    if name is None and len(rerankers) != 1:
        refuse("model", f"is missing, and the server has {len(rerankers)} rerankers. Name one.")
    return exchange.use(rerankers[0] if name is None else exchange.service.catalogue.named(name), "reranking")


def _text_of(document: Any, number: int) -> str:
    if not isinstance(text := document.get("text") if isinstance(document, dict) else document, str):
        refuse(f"documents[{number}]", "must be a text, or an object that has one as `text`.")
    return text


async def rerank(exchange: Exchange) -> Response:
    fields, version = await exchange.fields(), exchange.request.scope["path"][2]
    model = _find_model(exchange, fields.take("model", str))
    query, documents = fields.take("query", str, required=True), fields.take("documents", list, required=True)
    top_n, returns_documents = fields.take("top_n", int, within=(1, 2**31)), fields.take("return_documents", bool)
    processor = model.predictor.processor
    # A pair is cut where it was when the release was validated, which any higher limit leaves as it is.
    fields.take("max_tokens_per_doc", int, within=(getattr(processor.preprocessor, "max_length", None) or 512, 2**31))
    fields.allow_only({"rank_fields": ["text"], "max_chunks_per_doc": 1, "priority": 0})
    fields.finish()
    if not query.strip():
        refuse("query", "is empty. Give a text.")
    pairs = [[query, _text_of(document, number)] for number, document in enumerate(documents)]
    request = await exchange.run(model.with_options(), exchange.items(pairs, "documents"))
    if not np.isfinite(scores := np.array(request.ordered, float)).all():
        raise HttpError(400, f"the model gives no number for documents[{np.isfinite(scores).argmin()}]. Remove it.")
    # The protocol's scores lie between 0 and 1.
    activation = getattr(processor.task, "activation", None)
    shown = scores if activation == "sigmoid" else (scores + 1) / 2 if activation == "tanh" else sigmoid(scores)
    results = []
    for index in np.argsort(-scores, kind="stable")[:top_n].tolist():
        results.append({"index": index, "relevance_score": float(shown[index])})
        if returns_documents:
            document = documents[index]
            results[-1]["document"] = document if isinstance(document, dict) else {"text": document}
    meta = {"api_version": {"version": version}, "tokens": {"input_tokens": request.tokens}}
    return json_response({"id": str(uuid.uuid4()), "results": results, "meta": meta})
