"""One request, from its first byte to its reply: its limits, its model, its turn in the queue, and its client."""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from optimizer.runtime import queues
from optimizer.runtime.batcher import Stages
from optimizer.runtime.inference_protocol import ENGINE, JSON_LENGTH, RELEASE
from optimizer.runtime.items import Item
from optimizer.server import ServerOptions
from optimizer.server.access import authorise
from optimizer.server.catalogue import Catalogue
from optimizer.server.errors import HttpError, as_http_error
from optimizer.server.fields import Fields, parse_json
from optimizer.server.items import item_from
from optimizer.server.metrics import Metrics
from optimizer.server.models import Model

_UPLOAD_SECONDS = 120
# A request that is over sooner is spared the task that watches for its client to leave.
_UNWATCHED_SECONDS = 0.02
# The status that is counted for a client that has left.
GONE = 499


@dataclass
class Service:
    options: ServerOptions
    catalogue: Catalogue
    metrics: Metrics
    # Of the bodies of all requests under way.
    held_bytes: int = 0


def json_response(value: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(value), status, media_type="application/json")


class Exchange:
    def __init__(self, service: Service, request: Request) -> None:
        self.service, self.request, self.limits = service, request, service.options.limits
        self.model: Model | None = None
        # Where the reply has begun, and so cannot say it: how the request ended.
        self.late_status: int | None = None
        self._held = 0
        self._cleanups: list[Callable[[], object]] = []

    def _hold(self, size: int, most: int) -> None:
        self._held += size
        self.service.held_bytes += size
        self._check_size(self._held, most)
        if self.service.held_bytes > self.limits.all_bodies:
            raise HttpError(503, "the server holds all the requests that it has memory for. Try again shortly.")

    @staticmethod
    def _check_size(size: int, most: int) -> None:
        if size > most:
            raise HttpError(
                413, f"the body is over {most:,} bytes. Send less at a time, or raise the server's --max-body."
            )

    async def body(self, *, tensors: bool = False) -> bytes:
        headers, chunks = self.request.headers, []
        most = self.limits.all_bodies if tensors and JSON_LENGTH in headers else self.limits.body
        self._check_size(int(headers.get("content-length", 0)), most)
        if (encoding := headers.get("content-encoding", "identity")) not in ("identity", "gzip", "deflate"):
            raise HttpError(415, f"the body's encoding is {encoding}. Send it plain, or with gzip or deflate.")
        # These bits take either header.
        inflater = None if encoding == "identity" else zlib.decompressobj(32 + zlib.MAX_WBITS)
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in self.request.stream():
                    chunks.append(inflater.decompress(chunk, most - self._held + 1) if inflater else chunk)
                    self._hold(len(chunks[-1]), most)
        except zlib.error as error:
            raise HttpError(400, f"the body is not {encoding} ({error}). Correct its Content-Encoding.") from error
        except TimeoutError as error:
            raise HttpError(408, f"the body did not arrive within {_UPLOAD_SECONDS} s. Send it again.") from error
        if inflater and (inflater.unused_data or not inflater.eof):
            raise HttpError(400, f"the body is not one whole stream of {encoding}. Compress it again.")
        return b"".join(chunks)

    async def fields(self) -> Fields:
        return Fields(parse_json(await self.body()))

    def use(self, model: Model, *tasks: str) -> Model:
        """Keep the model until the reply has been sent, whatever replaces it. It must be of one of `tasks`, if any."""
        self.model = model
        model.users += 1
        if tasks and model.task not in tasks:
            problem = f"the task of `{model.name}` is {model.task}, and this route is for {' or '.join(tasks)}"
            raise HttpError(400, f"{problem}. Send its items to /predict/{model.name}.", parameter="model")
        return model

    def check_count(self, count: int, name: str) -> None:
        if not 0 < count <= self.limits.items:
            problem = f"`{name}` has {count:,} items, and a request takes from 1 to {self.limits.items:,}"
            raise HttpError(413 if count else 400, f"{problem} (--max-items).", parameter=name)

    def items(self, values: Sequence[Any], name: str) -> list[Item]:
        """Return the items in a list of the request's, which has this name."""
        assert self.model is not None
        self.check_count(len(values), name)
        places = (f"{name}[{number}]" for number in range(len(values)))
        return [Item(item_from(v, self.model.kind, at), at) for v, at in zip(values, places, strict=True)]

    def _watch_client(self, events: asyncio.Queue[Any]) -> None:
        # After the body, the only message is that the client has left.
        left = asyncio.ensure_future(self.request.receive())
        left.add_done_callback(events.put_nowait)
        self._cleanups.append(left.cancel)

    async def events(self, request: queues.Request, queue: queues.RequestQueue | None = None) -> AsyncIterator[Any]:
        """Queue the request, and yield each place and piece of text until it is over. Its error is then raised."""
        assert self.model is not None
        model, queue = self.model, queue or self.model.queue
        assert queue is not None
        if model.users > self.limits.queue or model.depth >= self.limits.waiting_items:
            raise HttpError(429, f"the queue of `{model.name}` is full. Try again shortly.", "rate_limit_exceeded")
        events = asyncio.Queue[Any]()
        loop = asyncio.get_running_loop()
        request.notify = lambda event: loop.call_soon_threadsafe(events.put_nowait, event)
        queue.put(request)
        watch = loop.call_later(_UNWATCHED_SECONDS, self._watch_client, events)
        self._cleanups += [watch.cancel, partial(queue.cancel, request)]
        while (event := await events.get()) is not request:
            if isinstance(event, asyncio.Future):
                raise ClientDisconnect
            yield event
        if request.error:
            raise request.error
        self.service.metrics.items(model.name).inc(len(request.items))

    async def run(self, stages: Stages, items: list[Item], queue: queues.RequestQueue | None = None) -> queues.Request:
        """Return the request, with every result."""
        async for _ in self.events(request := queues.Request(stages, items), queue):
            pass
        return request

    def close(self) -> None:
        for cleanup in self._cleanups:
            cleanup()
        self.service.held_bytes -= self._held
        if self.model:
            self.model.users -= 1


Handler = Callable[[Exchange], Awaitable[Response]]


@dataclass(frozen=True)
class Endpoint:
    """A handler as an ASGI application. A `public` one needs no API key."""

    service: Service
    route: str
    handler: Handler
    public: bool = False

    async def _answer(self, exchange: Exchange) -> Response:
        model = None
        try:
            if not self.public:
                authorise(exchange.request.headers, self.service.options)
            model = None if self.public and self.service.options.api_key else self.service.catalogue.sole
            response = await self.handler(exchange)
        except ClientDisconnect:
            return Response(status_code=GONE)
        except Exception as raised:
            error = as_http_error(raised)
            response = json_response(error.body_for(exchange.request.scope["path"]), error.status)
            response.headers.update(error.headers)
            # Its frames hold the body and the items, in a cycle that would wait for the collector.
            raised.__traceback__ = None
        if model := exchange.model or model:
            response.raw_headers += [
                (RELEASE.encode(), model.digest.encode()),
                (ENGINE.encode(), model.engine_id.encode()),
            ]
        return response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, start = Exchange(self.service, Request(scope, receive)), time.perf_counter()
        try:
            response = await self._answer(exchange)
            await response(scope, receive, send)
        finally:
            exchange.close()
        metrics, labels = self.service.metrics, (exchange.model.name if exchange.model else "", self.route)
        metrics.requests(*labels, exchange.late_status or response.status_code).inc()
        metrics.seconds(*labels).observe(time.perf_counter() - start)
