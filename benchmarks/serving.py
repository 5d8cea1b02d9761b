"""`optimize serve` on loopback, beside `predict` and beside Infinity.

    python benchmarks/serving.py --data DIR --work DIR [--infinity PROGRAM] [ROW ...]

The rows are texts, sentences, images, lone, overload and chats. Under load, 64 clients each send one item at a time.
The contenders take turns, and a figure is the median of the runs after the first.
"""

import asyncio
import base64
import json
import shutil
import socket
import subprocess
import sys
import time
from argparse import Namespace
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import generation_jobs
import jobs
import measuring
import numpy as np
import yaml
from contenders import listing, run_rows, start
from http_load import Connections, Server, bare_call, closed_loop, request, running
from workloads import write_recipe

import optimizer
from optimizer.backends import timing
from optimizer.runtime.manifest import read_index

CLIENTS = 64
# The server and `predict` differ by little more than a machine drifts. Other servers are slow, and sit out most turns.
TURNS, PEERS_EVERY = 15, 5
OVERLOAD_SECONDS = 300


def _serve(release: Path) -> Any:
    return running([sys.executable, "-m", "optimizer", "serve", release], "/v2/health/ready")


def _embedding(name: str, text: Any) -> bytes:
    """As OpenAI's client asks."""
    return request("/v1/embeddings", {"model": name, "input": [text], "encoding_format": "base64"})


def _infinity(given: Namespace, model: Path, engine: str, name: str) -> Any:
    # Optimum finds an ONNX file only by a path within the working folder.
    command = [given.infinity, "v2", "--model-id", ".", "--served-model-name", name, "--engine", engine]
    command += ["--device", "cpu", "--url-prefix", "/v1", "--no-bettertransformer", "--log-level", "warning"]
    return running(
        command, "/health", model, DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", INFINITY_HOME=str(given.work / "infinity")
    )


def _in_int8(given: Namespace, library: Path) -> Path:
    """Return the model as Optimum exports and quantises it, which is Infinity's fastest on a CPU."""
    exported, folder = (library.with_name(f"optimum-{name}") for name in ("fp32", "int8"))
    if not folder.exists():
        optimum = [Path(given.infinity).with_name("optimum-cli")]
        exporting = ["export", "onnx", "--task", "feature-extraction", "--library-name", "transformers"]
        subprocess.run([*optimum, *exporting, "--model", library, exported], check=True)
        quantising = ["onnxruntime", "quantize", "--avx512_vnni", "--per_channel"]
        subprocess.run([*optimum, *quantising, "--onnx_model", exported, "-o", folder], check=True)
    return folder


def _compare(title: str, release: Path, items: Path, messages: list[bytes], peers: dict[str, Any]) -> None:
    with ExitStack() as stack:
        servers = {name: stack.enter_context(each) for name, each in ({title: _serve(release)} | peers).items()}
        _, predict = start("", "optimize", release, items)
        predict.stdout.readline()
        runs: dict[str, list[tuple[float, ...]]] = {name: [] for name in (*servers, "predict")}
        for turn in range(TURNS + 1):
            for name in [title] if turn % PEERS_EVERY else reversed(servers):
                replies, wall, cpu = closed_loop(servers[name], messages, CLIENTS)
                p50, p99 = np.quantile([reply.seconds for reply in replies], [0.5, 0.99])
                runs[name].append((len(messages) / wall, len(messages) / cpu, 1000 * p50, 1000 * p99))
            print(file=predict.stdin, flush=True)
            runs["predict"].append(tuple(1 / seconds for seconds in json.loads(predict.stdout.readline())))
        predict.communicate()
    columns = ("items/s", "items a CPU-second", "p50 ms", "p99 ms")
    rows = {n: dict(zip(columns, map(median, zip(*own[1:], strict=True)), strict=False)) for n, own in runs.items()}
    for name, row in list(rows.items())[1:]:
        column, target = ("items a CPU-second", "0.85") if name == "predict" else ("items/s", "1.5, at no worse a p99")
        row |= {"the first row's, over this": rows[title][column] / row[column], "target": target}
    measuring.print_table([{"job": name} | row for name, row in rows.items()])
    print()


def texts(given: Namespace, *, short: bool = False) -> None:
    release, library, own = jobs.e5_release(given, "onnxruntime-cpu", calibrated=True)
    own, name = [text for text in own if len(text) < 300] * 3 if short else own, read_index(release).name
    peers = {}
    if given.infinity:
        peers["Infinity, its default: PyTorch"] = _infinity(given, library, "torch", name)
        peers["Infinity, ONNX Runtime in INT8"] = _infinity(given, _in_int8(given, library), "optimum", name)
    items, messages = listing(given.work / "served.txt", own, len(own)), [_embedding(name, text) for text in own]
    _compare(f"e5 INT8, {'sentences' if short else 'mixed texts'}", release, items, messages, peers)


def sentences(given: Namespace) -> None:
    texts(given, short=True)


def images(given: Namespace) -> None:
    files = list(islice(cycle(sorted((given.data / "coco/images").glob("*.jpg"))), 1000))
    messages = [request("/predict/yolo", file.read_bytes()) for file in files]
    _compare("YOLOv5n", jobs.yolo_release(given), listing(given.work / "served.txt", files, len(files)), messages, {})


def _post(connection: HTTPConnection, path: str, text: str) -> None:
    connection.request("POST", path, json.dumps({"items": [text]}).encode())
    assert json.load(connection.getresponse())["results"]


def lone(given: Namespace) -> None:
    """One short text at a time. A bare socket shows the server's time, and Python's client adds its own."""
    rows, text = [], "A fine film, and an hour too long."
    releases = {
        "a table of vectors": jobs.table_release(given),
        "e5 INT8": jobs.e5_release(given, "onnxruntime-cpu", calibrated=True)[0],
    }
    for title, release in releases.items():
        with _serve(release) as server, optimizer.load(release) as engine:
            path, address = f"/predict/{read_index(release).name}", ("127.0.0.1", server.port)
            calls = [
                partial(engine.predict, [text]),
                partial(bare_call, socket.create_connection(address), request(path, {"items": [text]})),
                partial(_post, HTTPConnection(*address), path, text),
            ]
            timed = timing.time_interleaved(list(map(timing.wall_clock, calls)), seconds=10, warmup=20)
        direct, bare, client = (1000 * median(own) for own in timed)
        row = {"model": title, "predict ms": direct, "ms added": bare - direct, "target": 1}
        rows.append(row | {"ms added with http.client": client - direct})
    measuring.print_table(rows)


async def _hold(server: Server, messages: list[bytes], rate: float, replies: list[Any], midway: Any) -> list[float]:
    """Send at this rate, and add each reply to `replies`. Returns the server's MiB at each tenth of the time."""
    connections, begun, memory, count = Connections(server), time.perf_counter(), [], int(rate * OVERLOAD_SECONDS)

    async def send(number: int) -> None:
        replies.append((place := number % len(messages), await connections.call(messages[place])))

    async with asyncio.TaskGroup() as group:
        for number in range(1, count + 1):
            await asyncio.sleep(begun + number / rate - time.perf_counter())
            group.create_task(send(number))
            if number % (count // 10) == 0:
                memory.append(server.process.memory_info().rss / 2**20)
            if number == count // 2:
                group.create_task(asyncio.to_thread(midway))
    connections.close()
    return memory


def _successor(first: Path) -> Path:
    """Return the recipe of a release whose every answer differs, so that one from the wrong release shows."""
    recipe = yaml.safe_load(first.with_suffix(".yaml").read_text())
    recipe["data"] = {role: data | {"prefix": "query: "} for role, data in recipe["data"].items()}
    return write_recipe(first.with_name("successor.yaml"), **recipe | {"name": read_index(first).name})


def overload(given: Namespace) -> None:
    """Twice its capacity, with a bad item in every twenty, while another engine is published in its folder."""
    first, _, own = jobs.e5_release(given, "onnxruntime-cpu", calibrated=True)
    name, folder, second, wanted = read_index(first).name, given.work / "live", _successor(first), []
    measuring.optimize(second)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(first, folder)
    for release in (first, second.with_suffix("")):
        with optimizer.load(release) as engine:
            wanted.append(np.array(engine.predict(own)))
    good, bad = [_embedding(name, text) for text in own], request(f"/predict/{name}", {"items": [["a", "pair"]]})
    messages, replies = [message if number % 20 else bad for number, message in enumerate(good)], []
    with _serve(folder) as server:
        capacity = len(good) / closed_loop(server, good, CLIENTS)[1]
        publish = partial(measuring.optimize, second, "--out", folder)
        memory = asyncio.run(_hold(server, messages, 2 * capacity, replies, publish))
    digests, seen = [read_index(release).digest.encode() for release in (first, folder)], defaultdict(list)
    for number, reply in replies:
        release = digests.index(reply.head.partition(b"optimize-release: ")[2].partition(b"\r")[0])
        is_right = reply.status in (429, 200 if number % 20 else 400)
        if is_right and reply.status == 200:
            got = np.frombuffer(base64.b64decode(json.loads(reply.body)["data"][0]["embedding"]), "<f4")
            errors = [np.linalg.norm(vectors[number] - got) for vectors in wanted]
            is_right = errors[release] == min(errors) < 0.1
        seen[release + 1, reply.status, "right" if is_right else "WRONG"].append(1000 * reply.seconds)
    columns = ("release", "status", "answer", "replies", "p50 ms")
    measuring.print_table(
        [dict(zip(columns, (*key, len(ms), median(ms)), strict=True)) for key, ms in sorted(seen.items())]
    )
    print(f"{2 * capacity:.0f} requests a second. MiB at each tenth of the time:", *map(round, memory))


def chats(given: Namespace) -> None:
    """Answers of different lengths, so that each chat joins a batch that is under way."""
    release, rows = generation_jobs.smol_release(given, "FP32", [], "parity"), []
    topics = ["steam engines", "the moon", "bread", "chess", "rivers", "glass", "bees", "maps"] * 3
    bodies = [
        {
            "model": "FP32",
            "messages": [{"role": "user", "content": f"Write an essay on {topic}."}],
            "max_tokens": 32 + 4 * n,
        }
        for n, topic in enumerate(topics)
    ]
    with _serve(release) as server:
        for clients, count in ((1, 4), (8, len(bodies))):
            replies, wall, _ = closed_loop(
                server, [request("/v1/chat/completions", b) for b in bodies[:count]], clients
            )
            rate = sum(json.loads(reply.body)["usage"]["completion_tokens"] for reply in replies) / wall
            rows.append({"clients": clients, "tokens/s": rate})
    measuring.print_table(rows)


def main() -> None:
    parser = measuring.arguments(__doc__, ["texts", "sentences", "images", "lone", "overload", "chats"])
    parser.add_argument("--infinity", metavar="PROGRAM", help="`infinity_emb`, in an environment of its own")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="SmolLM2, if it has been exported already")
    run_rows(parser, globals())


if __name__ == "__main__":
    main()
