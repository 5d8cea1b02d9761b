"""The routes, and the server's life from its socket to its last reply."""

import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files
from pathlib import Path
from types import FrameType

import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route, Router

from optimizer.runtime import suggest
from optimizer.server import ServerOptions, access
from optimizer.server.catalogue import Catalogue
from optimizer.server.errors import HttpError, log
from optimizer.server.exchange import Endpoint, Exchange, Handler, Service
from optimizer.server.metrics import Metrics
from optimizer.server.protocols import cohere, inference, openai, openai_audio, openai_text, predict

# Longer than a client's or a proxy's own, so that it is they who close an idle connection.
_KEEP_ALIVE_SECONDS = 75
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src blob: data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


async def _page(exchange: Exchange) -> Response:
    page = files(__package__).joinpath("page.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": f"{_PAGE_POLICY}; frame-ancestors 'none'"})


async def _metrics(exchange: Exchange) -> Response:
    return Response(generate_latest(exchange.service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


_PUBLIC: dict[str, Handler] = {
    "GET /": _page,
    "GET /v2/health/live": inference.health,
    "GET /v2/health/ready": inference.health,
}
_ROUTES: dict[str, Handler] = {
    "POST /predict/{name}": predict.predict,
    "POST /v1/embeddings": openai.embeddings,
    "POST /v1/completions": openai_text.completions,
    "POST /v1/chat/completions": openai_text.chat,
    "POST /v1/audio/transcriptions": openai_audio.transcriptions,
    "POST /v1/rerank": cohere.rerank,
    "POST /v2/rerank": cohere.rerank,
    "GET /v1/models": openai.models,
    "GET /v1/models/{name}": openai.model,
    **inference.ROUTES,
    "GET /metrics": _metrics,
    **_PUBLIC,
}


async def _no_route(exchange: Exchange) -> Response:
    asked = f"{exchange.request.method} {exchange.request.scope['path'][:80]}"
    raise HttpError(404, f"there is no route `{asked}`. {suggest(asked, _ROUTES)}")


def application(service: Service) -> Router:
    @asynccontextmanager
    async def lifespan(_: Router) -> AsyncIterator[None]:
        watchers = [asyncio.create_task(service.catalogue.watch(model.name)) for model in service.catalogue]
        yield
        for watcher in watchers:
            watcher.cancel()

    routes = []
    for route, handler in _ROUTES.items():
        method, path = route.split()
        routes.append(Route(path, Endpoint(service, path, handler, route in _PUBLIC), methods=[method]))
    return Router([*routes, Route("/{path:path}", Endpoint(service, "other", _no_route))], lifespan=lifespan)


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Stop taking requests. Ctrl-C then ends the process at once, with no cleanup under a running engine."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def serve(folders: Sequence[Path], options: ServerOptions) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the requests under way have their replies."""
    with access.bind(options) as listener:
        metrics = Metrics()
        service = Service(options, Catalogue(folders, options, metrics), metrics)
        config = uvicorn.Config(
            application(service),
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server = _Server(config)
        # uvicorn does the same, but only once it runs, and a client may act on the line below.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        server.run([listener])
        for model in service.catalogue:
            model.close()
