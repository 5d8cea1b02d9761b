"""Starting, overload, clients that leave, new releases and stopping."""

import asyncio
import gc
import json
import shutil
import signal
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import numpy as np
import openai
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from optimizer.server import Limits, ServerOptions
from optimizer.server.catalogue import Catalogue
from optimizer.server.metrics import Metrics
from tests.support.keys import write_keys
from tests.support.programs import wait_for
from tests.support.server import VECTORS, digest, embedded, embedder, serve, slow

# It takes the slow model a good part of a second.
LONG = [3500.0]


def refusal(*words):
    command = [sys.executable, "-m", "optimizer", "serve", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stderr


def test_it_does_not_start_on_a_doubt(project):
    folder, public = embedder(project), write_keys(project, Ed25519PrivateKey.generate())[1]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for code, said, words in (
            (2, "--api-key-file, or --no-api-key", ["--host", "0.0.0.0"]),
            (2, "must hold one API key", ["--api-key-file", project.file("key.txt", "\n")]),
            (1, "signed", ["--key", public]),
            (2, "both serve `embedder`", [folder]),
            (3, "cannot listen", ["--port", taken.getsockname()[1]]),
        ):
            found, errors = refusal(folder, *words, *([] if "--port" in words else ["--port", 0]))
            assert (found, said in errors) == (code, True), errors


def test_a_signed_and_encrypted_release_is_served_to_those_with_the_key(project):
    (private, public), secret = write_keys(project, Ed25519PrivateKey.generate()), project.file("secret", "ab" * 32)
    folder, key = (
        embedder(project, options={"sign": private, "encrypt": secret}),
        project.file("key.txt", "\ufeffsesame\r\n"),
    )
    with serve(project, folder, "--key", public, "--decrypt", secret, "--api-key-file", key) as server:
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesam").embeddings.create(model="embedder", input="w1")
        reply = openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame").embeddings.create(
            model="embedder", input="w1"
        )
        assert reply.data[0].embedding == pytest.approx(embedded("w1"), abs=1e-5)
        replies = {
            path: server.call(path) for path in ("/", "/v2/health/ready", "/metrics", "/v1/models", "/v2", "/absent")
        }
        assert [reply.status for reply in replies.values()] == [200, 200, 401, 401, 401, 401]
        assert not any(reply.getheader("optimize-release") for reply in replies.values())
        assert project.main("verify", folder, "--url", server.url, "--decrypt", secret)[0] == 2
        assert project.main("verify", folder, "--url", server.url, "--decrypt", secret, "--api-key-file", key)[0] == 0
        embedder(project, 2 * VECTORS, options={"encrypt": secret, "unprotected": True})
        wait_for(lambda: "does not take the new one" in server.log.read_text())
        assert project.main("sign", folder, "--key", private)[0] == 0
        wait_for(lambda: server.log.read_text().count("serving") == 2)
    assert "sesame" not in server.log.read_text()


def test_a_new_release_is_taken_with_no_failed_request_and_a_damaged_one_is_not(project):
    folder, done = embedder(project), Event()
    tables = {digest(folder): VECTORS}

    def ask(_):
        seen = []
        while not done.is_set():
            reply = server.call("/predict/embedder", b"w1 w2")
            seen.append((reply.status, reply.getheader("optimize-release"), reply.json))
        return seen

    def serves(release):
        return wait_for(lambda: server.call("/v1/models").json["data"][0]["release"] == release)

    with serve(project, folder) as server, ThreadPoolExecutor(4) as pool:
        asked = pool.map(ask, range(4))
        try:
            tables[second := digest(embedder(project, -VECTORS))] = -VECTORS
            serves(second)
            third = embedder(project, 3 * VECTORS, options={"out": project.folder / "third"}).with_name("third")
            shutil.copytree(third, damaged := project.folder / "damaged")
            next(damaged.glob("tasks/*/tokenizer.json")).write_text("{}")
            shutil.copytree(damaged, folder, dirs_exist_ok=True)
            wait_for(lambda: server.metric("optimize_reloads_total", outcome="refused"))
            serves(second)
            tables[digest(third)] = 3 * VECTORS
            shutil.copytree(third, folder, dirs_exist_ok=True)
            serves(digest(third))
        finally:
            done.set()
        seen = [reply for own in asked for reply in own]
        assert {status for status, *_ in seen} == {200} and len({release for _, release, _ in seen}) >= 2
        assert all(np.allclose(r["results"], embedded("w1 w2", tables[name]), atol=1e-4) for _, name, r in seen)
        assert "tokenizer.json does not match its digest" in server.log.read_text()
        shutil.rmtree(folder)
        wait_for(lambda: server.metric("optimize_reloads_total", outcome="refused") == 2)
        assert server.predict("embedder", ["w1"])


def test_a_release_that_is_replaced_leaves_memory(project):
    options = ServerOptions("127.0.0.1", 0, Limits(body=2**20, items=8, pixels=1, seconds=1, queue=8))
    catalogue = Catalogue([embedder(project)], options, Metrics())
    old = weakref.ref(catalogue.named("embedder").predictor.runner)
    embedder(project, -VECTORS)

    async def watch_until_freed():
        watching = asyncio.create_task(catalogue.watch("embedder"))
        await asyncio.to_thread(wait_for, lambda: old() is None, 30)
        watching.cancel()

    # Left to itself, Python may take hours to collect an old generation.
    gc.disable()
    try:
        asyncio.run(watch_until_freed())
    finally:
        gc.enable()
        catalogue.named("embedder").close()
    assert (old(), catalogue.named("embedder").digest) == (None, digest(project.folder / "embedder"))


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_it(project):
    with serve(project, slow(project), "--max-queue", 2) as server:
        waiting = [server.send("/predict/slow", {"items": [LONG] * 500}) for _ in range(2)]
        wait_for(lambda: server.metric("optimize_queue_depth") > 900)
        reply = server.call("/predict/slow", {"items": [[1.0]]})
        assert (reply.status, reply.getheader("retry-after")) == (429, "1")
        for connection in waiting:
            connection.close()
        wait_for(lambda: server.metric("optimize_requests_total", status="499") == 2)
        assert server.metric("optimize_queue_depth") == 0
        assert server.predict("slow", [[1.0]]) == [{"y": [1.0]}]
        assert server.metric("optimize_batch_size_count") < 100


def test_bodies_are_refused_once_they_fill_their_memory(project):
    with serve(project, embedder(project), "--max-body", 1) as server:
        unfinished = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(8)]
        for connection in unfinished:
            connection.sendall(
                b"POST /predict/embedder HTTP/1.1\r\nContent-Length: 1048576\r\n\r\n" + b" " * (2**20 - 1)
            )
        wait_for(
            lambda: (
                server.call("/predict/embedder", b"w1 w2 w3 w4").status
                and server.metric("optimize_requests_total", status="503")
            )
        )
        for connection in unfinished:
            connection.close()
        wait_for(lambda: server.call("/predict/embedder", b"w1 " * 300_000).status == 200)


def test_tensors_of_many_clients_join_and_sigterm_lets_them_finish(project):
    def body(value):
        return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [value]}]}

    def answers(connections):
        return [json.load(connection.getresponse())["outputs"][0]["data"][0] for connection in connections]

    # Every batch is slow, so that requests come faster than they are answered on any host.
    values = [LONG[0] + number for number in range(32)]
    with serve(project, slow(project)) as server:
        assert answers([server.send("/v2/models/slow/infer", body(value)) for value in values]) == values
        assert server.metric("optimize_batch_size_count") < server.metric("optimize_batch_size_sum") / 2
        connection = server.send("/predict/slow", {"items": [LONG] * 6})
        wait_for(lambda: server.metric("optimize_batch_size_sum") > len(values))
        server.process.send_signal(signal.SIGTERM)
        assert json.load(connection.getresponse()) == {"results": [{"y": LONG}] * 6}
        assert server.process.wait(60) == 0


def test_a_second_ctrl_c_does_not_wait(project):
    with serve(project, slow(project)) as server, closing(server.send("/predict/slow", {"items": [LONG] * 2000})):
        wait_for(lambda: server.metric("optimize_queue_depth"))
        wait_for(lambda: server.process.send_signal(signal.SIGINT) or server.process.poll(), 30)
        assert server.process.returncode == -signal.SIGINT
