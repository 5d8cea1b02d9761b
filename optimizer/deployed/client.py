"""Calls a server over the Open Inference Protocol."""

import json
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit

from optimizer.runtime import Feed, GateError, InputError, SetupError, np
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.engines.runners import join_stages
from optimizer.runtime.inference_protocol import DTYPES, ENGINE, JSON_LENGTH, RELEASE, read_tensors, write_tensors
from optimizer.runtime.served_runner import ModelError, ServedRunner
from optimizer.runtime.triton_layout import ITEM, RESULT, ServedGraph, model_names

_TIMEOUT_SECONDS = 600
# A busy server is asked again after so many seconds.
_PAUSES = (0.1, 0.5, 1, 2, 4, 8)


class Client:
    """Threads may share it. It follows no redirect, so its key goes nowhere else."""

    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            self._url = urlsplit(url if "://" in url else f"http://{url}")
            usable = self._url.scheme in ("http", "https") and self._url.hostname and self._url.port != 0
        except ValueError:
            usable = False
        if not usable or self._url.username or self._url.query:
            raise InputError("--url must be like http://HOST:8000, with no credentials. A key goes in --api-key-file.")
        self.url = self._url.geturl().rstrip("/")
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        # What `optimize serve` has named in its replies: each release's digest, with its engine's id.
        self.releases: dict[str, str] = {}

    def _send_once(self, path: str, body: bytes | None, headers: dict[str, str]) -> tuple[HTTPResponse, bytes]:
        kind = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        try:
            with closing(kind(self._url.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                target = f"{self._url.path.rstrip('/')}/v2{path}"
                connection.request("GET" if body is None else "POST", target, body, self._headers | headers)
                return (response := connection.getresponse()), response.read()
        except (OSError, HTTPException) as error:
            raise SetupError(
                f"{self.url} does not answer ({error!r}). Check the server, and name its HTTP port."
            ) from error

    def _send(self, path: str, body: bytes | None = None, **headers: str) -> tuple[dict[str, Any], memoryview]:
        """Return the reply's JSON, and the bytes after that."""
        for pause in (*_PAUSES, 0):
            response, content = self._send_once(path, body, headers)
            if response.status not in (429, 503):
                break
            time.sleep(pause)
        if response.status in (401, 403):
            raise InputError(f"{self.url} refuses the call ({response.status}). Give its key with --api-key-file.")
        try:
            length = int(response.getheader(JSON_LENGTH) or len(content))
            reply = dict(json.loads(content[:length]))
        except (ValueError, TypeError) as error:
            problem = f"{self.url}/v2{path} answers {response.status}, and not in the Open Inference Protocol"
            raise SetupError(f"{problem}. Name the HTTP port of `optimize serve` or of Triton.") from error
        if response.status in (413, 429, 503):
            raise SetupError(f"{self.url} has no room for the request: {reply.get('error')}")
        if response.status != 200:
            raise ModelError(f"{reply.get('error') or response.status}")
        if digest := response.getheader(RELEASE):
            self.releases[digest] = response.getheader(ENGINE, "")
        return reply, memoryview(content)[length:]

    def describe(self, model: str, part: str = "") -> dict[str, Any]:
        return self._send(f"/models/{quote(model, safe='')}{part}")[0]

    def infer(self, model: str, feed: Feed) -> Feed:
        entries, contents = write_tensors(feed, feed)
        head = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}}).encode()
        path = f"/models/{quote(model, safe='')}/infer"
        reply, rest = self._send(path, b"".join([head, *contents]), **{JSON_LENGTH: str(len(head))})
        outputs = read_tensors(reply.get("outputs", ()), rest)
        return {n: np.strings.decode(a.astype(bytes)) if a.dtype == object else a for n, a in outputs.items()}

    def predict(self, model: str, parts: Sequence[str | bytes]) -> Any:
        """Return the result of one raw item, or the InputError that the server refuses it with."""
        try:
            return json.loads(self.infer(model, {ITEM: np.array([parts], object)})[RESULT].item())
        except ModelError as error:
            return InputError(str(error))

    def _graph_runner(self, graph: Engine, model: str) -> Runner:
        metadata, config = self.describe(model), self.describe(model, "/config")
        types = {port["name"]: DTYPES.get(port["datatype"]) for port in metadata["inputs"]}
        offered = {port["name"] for port in (*metadata["inputs"], *metadata["outputs"])}
        if lacking := {t.name for t in (*graph.inputs, *graph.outputs)} - offered:
            raise GateError(f"`{model}` at {self.url} has no tensor `{min(lacking)}`. Deploy this release there.")
        stored = {t.dtype: types[t.name] or t.dtype for t in graph.inputs}
        served = ServedGraph(model=model, max_batch_size=config.get("max_batch_size", 0), types=stored)
        return ServedRunner(graph, served, partial(self.infer, model))

    def runner(self, engine: Engine, name: str) -> Runner:
        """Return a runner of the engine that the server holds under this name."""
        models = dict(zip((graph.folder for graph in engine.stages), model_names(engine, name), strict=True))
        return join_stages(engine, lambda graph: self._graph_runner(graph, models[graph.folder]))
