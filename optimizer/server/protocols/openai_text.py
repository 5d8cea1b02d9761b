"""OpenAI's routes for completions and chats, whole or as server-sent events."""

import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import orjson
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from optimizer.runtime import queues
from optimizer.runtime.items import Item
from optimizer.runtime.queues.texts import Written
from optimizer.server.errors import as_http_error
from optimizer.server.exchange import GONE, Exchange, json_response
from optimizer.server.fields import Fields, refuse
from optimizer.server.protocols.openai import read_texts, use_model

_TASKS = ("text-generation", "text-to-text")
# Where neither the request nor the model has a limit. The first is the protocol's own.
_COMPLETION_TOKENS, _CHAT_TOKENS = 16, 1024
_MOST_STOPS, _LONGEST_STOP = 16, 256
_ANY_COUNT = (1, 2**31)
# Clients send these by default. No other value of theirs can be obeyed.
_NEUTRAL: dict[str, Any] = {"n": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
_NEUTRAL_IN_COMPLETIONS = {"best_of": 1, "echo": False, "suffix": ""}
_NEUTRAL_IN_CHATS = {
    "logprobs": False,
    "store": False,
    "tools": [],
    "modalities": ["text"],
    "response_format": {"type": "text"},
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def read_stops(fields: Fields) -> tuple[str, ...] | None:
    given = fields.take("stop", str, list)
    stops = [given] if isinstance(given, str) else given or []
    if len(stops) > _MOST_STOPS or not all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops):
        refuse("stop", f"must be up to {_MOST_STOPS} texts, of 1 to {_LONGEST_STOP} characters.")
    return tuple(stops) or None


def _finish_reason(written: Written) -> str:
    return "stop" if written.complete else "length"


class _Reply:
    """Takes the parameters that both routes have."""

    def __init__(self, exchange: Exchange, fields: Fields, items: list[Item], most: int | None, usual: int) -> None:
        assert exchange.model is not None
        model, seed = exchange.model, fields.take("seed", int)
        predictor = model.with_options(
            usual_tokens=usual,
            max_new_tokens=most,
            temperature=fields.take("temperature", float, within=(0, 2)),
            top_p=fields.take("top_p", float, within=(0, 1)),
            top_k=fields.take("top_k", int, within=_ANY_COUNT),
            seed=seed and seed % 2**64,
            stop=read_stops(fields),
        )
        self.streams, stream_options = bool(fields.take("stream", bool)), fields.take("stream_options", dict)
        if stream_options and not self.streams:
            refuse("stream_options", "needs `stream`. Add that, or remove this.")
        extras = Fields(stream_options or {}, "stream_options")
        self._streams_usage = extras.take("include_usage", bool)
        extras.choose("include_obfuscation", False)
        fields.take("user", str)
        fields.allow_only(_NEUTRAL)
        extras.finish()
        fields.finish()
        self._exchange, self._request = exchange, queues.Request(predictor, items, streams_text=self.streams)
        self._head = {"created": int(time.time()), "model": model.name, "system_fingerprint": model.digest}

    def _usage(self) -> dict[str, int]:
        read, written = self._request.tokens, sum(result.tokens for result in self._request.ordered)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def _chunks(self, choice: Callable[[str, bool], dict[str, Any]]) -> AsyncIterator[dict[str, Any]]:
        begun, usage = set[int](), {"usage": None} if self._streams_usage else {}

        def chunk(index: int, text: str, reason: str | None) -> dict[str, Any]:
            own = choice(text, index not in begun) | {"index": index, "logprobs": None, "finish_reason": reason}
            begun.add(index)
            return self._head | {"choices": [own]} | usage

        async for index, piece in self._exchange.events(self._request):
            yield chunk(index, piece, None)
        for index, written in enumerate(self._request.ordered):
            yield chunk(index, "", _finish_reason(written))
        if usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    async def _lines(self, first: dict[str, Any], rest: AsyncIterator[dict[str, Any]]) -> AsyncIterator[bytes]:
        self._exchange.late_status = GONE
        yield b"data: %b\n\n" % orjson.dumps(first)
        try:
            async for chunk in rest:
                yield b"data: %b\n\n" % orjson.dumps(chunk)
        except ClientDisconnect:
            return
        except Exception as raised:
            self._exchange.late_status = (error := as_http_error(raised)).status
            yield b"data: %b\n\n" % orjson.dumps(error.body_for("/v1/"))
            return
        self._exchange.late_status = None
        yield b"data: [DONE]\n\n"

    async def send(self, prefix: str, kind: str, choice: Callable[[str, bool], dict[str, Any]]) -> Response:
        """`choice` gives a choice's own keys from its text, or from a piece of that and whether it is the first."""
        self._head |= {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
        chunks = self._chunks(choice)
        if self.streams:
            # Until the first is there, a refusal can still have its status.
            lines = self._lines(await anext(chunks), chunks)
            return StreamingResponse(lines, media_type="text/event-stream", headers={"cache-control": "no-cache"})
        async for _ in self._exchange.events(self._request):
            pass
        choices = [
            choice(written.text, True) | {"index": index, "logprobs": None, "finish_reason": _finish_reason(written)}
            for index, written in enumerate(self._request.ordered)
        ]
        return json_response(self._head | {"choices": choices, "usage": self._usage()})


async def completions(exchange: Exchange) -> Response:
    fields = await exchange.fields()
    use_model(exchange, fields, *_TASKS)
    fields.allow_only(_NEUTRAL_IN_COMPLETIONS)
    items = exchange.items(read_texts(fields, "prompt"), "prompt")
    most = fields.take("max_tokens", int, within=_ANY_COUNT)
    reply = _Reply(exchange, fields, items, most, _COMPLETION_TOKENS)
    return await reply.send("cmpl", "text_completion", lambda text, first: {"text": text})


def _read_message(given: Any, place: str) -> dict[str, Any]:
    """Return it as a chat template takes it. Its other keys, such as `name`, are the template's to read."""
    fields = Fields(given, place)
    if (role := _ROLES.get(fields.take("role", str, required=True))) is None:
        refuse(f"{place}.role", f"must be {' or '.join(_ROLES)}.")
    content = fields.take("content", str, list, required=not given.get("tool_calls")) or ""
    if isinstance(content, list):
        parts = [Fields(part, f"{place}.content[{number}]") for number, part in enumerate(content)]
        content = "\n".join(part.choose("type", "text") and part.take("text", str, required=True) for part in parts)
    return {key: value for key, value in given.items() if value is not None} | {"role": role, "content": content}


async def chat(exchange: Exchange) -> Response:
    fields = await exchange.fields()
    use_model(exchange, fields, *_TASKS)
    messages = [_read_message(m, f"messages[{n}]") for n, m in enumerate(fields.take("messages", list, required=True))]
    fields.allow_only(_NEUTRAL_IN_CHATS)
    fields.choose("tool_choice", "none", "auto")
    most, older = (fields.take(name, int, within=_ANY_COUNT) for name in ("max_completion_tokens", "max_tokens"))
    if most and older and most != older:
        refuse("max_tokens", "differs from `max_completion_tokens`. Remove one.")
    item = Item({"messages": messages}, "messages")
    reply = _Reply(exchange, fields, [item], most or older, _CHAT_TOKENS)
    if reply.streams:
        return await reply.send("chatcmpl", "chat.completion.chunk", _delta)
    return await reply.send("chatcmpl", "chat.completion", _message)


def _message(text: str, first: bool) -> dict[str, Any]:
    return {"message": {"role": "assistant", "content": text, "refusal": None}}


def _delta(text: str, first: bool) -> dict[str, Any]:
    return {"delta": {"role": "assistant", "content": text} if first else {"content": text} if text else {}}
