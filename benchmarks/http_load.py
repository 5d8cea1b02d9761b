"""Servers on loopback, and clients that take little of the cores that they share with those."""

import asyncio
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import psutil


class Reply(NamedTuple):
    status: int
    head: bytes
    body: bytes
    seconds: float


def request(path: str, body: Any) -> bytes:
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    kind = "octet-stream" if isinstance(body, bytes) else "json"
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/{kind}\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


def _body_length(head: bytes) -> int:
    return int(head.partition(b"content-length:")[2].partition(b"\r")[0])


@dataclass
class Server:
    process: psutil.Process
    port: int

    @property
    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


class Connections:
    """Gives each call the longest idle connection, so that none outlasts the server's patience, or a new one."""

    def __init__(self, server: Server) -> None:
        self._port, self._idle = server.port, []

    async def call(self, message: bytes) -> Reply:
        start = time.perf_counter()
        reader, writer = self._idle.pop(0) if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(message)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(_body_length(head))
        self._idle.append((reader, writer))
        return Reply(int(head[9:12]), head, body, time.perf_counter() - start)

    def close(self) -> None:
        for _, writer in self._idle:
            writer.close()


def bare_call(connection: socket.socket, message: bytes) -> None:
    connection.sendall(message)
    head, _, body = connection.recv(2**16).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    while len(body) < _body_length(head):
        body += connection.recv(2**16)


def closed_loop(server: Server, messages: list[bytes], clients: int) -> tuple[list[Reply], float, float]:
    """Each client waits for its reply. Returns the replies, the seconds, and the server's seconds of CPU."""

    async def run() -> list[Reply]:
        connections, waiting, replies = Connections(server), iter(messages), []

        async def client() -> None:
            for message in waiting:
                replies.append(await connections.call(message))

        await asyncio.gather(*(client() for _ in range(clients)))
        connections.close()
        return replies

    start, before = time.perf_counter(), server.cpu_seconds
    replies = asyncio.run(run())
    assert {reply.status for reply in replies} == {200}, max(replies)
    return replies, time.perf_counter() - start, server.cpu_seconds - before


@contextmanager
def running(command: list[Any], ready: str, folder: Path | None = None, **variables: str) -> Iterator[Server]:
    """Start a server that takes `--host` and `--port`, and wait until the path `ready` answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(URLError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{ready}"):
                    break
                time.sleep(0.2)
            yield Server(psutil.Process(process.pid), port)
        finally:
            process.terminate()
