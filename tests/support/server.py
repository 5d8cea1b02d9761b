"""`optimize serve` in a process of its own, on loopback, and small releases for it."""

import json
import re
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from subprocess import Popen

import numpy as np
import onnx
from prometheus_client.parser import text_string_to_metric_families

from optimizer.runtime.manifest import read_index
from tests.support import raw
from tests.support.graphs import Net
from tests.support.programs import serving, wait_for

WORDS = ["[PAD]", "[UNK]", *(f"w{n}" for n in range(30))]
VECTORS = np.random.default_rng(0).standard_normal((len(WORDS), 8))
SENTENCES = [" ".join(np.random.default_rng(n).choice(WORDS[2:], 1 + n % 9)) for n in range(48)]
CHECKED = "[build, parity]"


@dataclass
class Server:
    process: Popen
    log: Path
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, path, body=None, **headers):
        """Returns the open connection. `body` is bytes or a JSON value."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def call(self, path, body=None, **headers):
        """Returns the response, with its `content` and, if that is JSON, its `json`."""
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            response.content = response.read()
        response.json = json.loads(response.content) if "json" in response.getheader("content-type", "") else None
        return response

    def predict(self, name, items, **options):
        response = self.call(f"/predict/{name}", {"items": items} | options)
        assert response.status == 200, response.content
        return response.json["results"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics").content.decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def started(command, log, **options):
    log.unlink(missing_ok=True)

    def port():
        assert process.poll() is None, log.read_text()
        return re.search(r"Listening on http://.*:(\d+)\n", log.read_text())

    with serving(command, log, **options) as process:
        yield Server(process, log, int(wait_for(port)[1]))
    assert "Traceback" not in log.read_text()


def serve(project, *words):
    return started([sys.executable, "-m", "optimizer", "serve", *words, "--port", 0], project.folder / "serve.log")


def digest(folder):
    return read_index(folder).digest


def publish(project, name, passes=CHECKED, options=None, **recipe):
    """Returns the release's folder."""
    project.run(passes, {"out": project.folder / name} | (options or {}), name=name, **recipe)
    return project.folder / name


def _save_summed(project, table, output):
    net = Net()
    ids, mask = (net.input(name, ["batch", "sequence"], np.int64) for name in ("input_ids", "attention_mask"))
    real = net.op("Unsqueeze", net.op("Cast", mask, to=onnx.TensorProto.FLOAT), [2])
    summed = net.op("ReduceSum", net.op("Mul", net.op("Gather", table, ids), real), [1], keepdims=0)
    onnx.save(net.model(**{output: summed}), project.folder / "model.onnx")
    raw.save_tokenizer(project, WORDS)


def embedder(project, table=VECTORS, name="embedder", **more):
    """It sums its words' vectors."""
    _save_summed(project, table, "embedding")
    project.file("texts.txt", "\n".join(SENTENCES))
    data = {"validation": {"text": "texts.txt", "tokenizer": "tokenizer.json"}}
    return publish(project, name, **{"data": data, "task": "embedding"} | more)


def embedded(text, table=VECTORS):
    return sum(table[WORDS.index(word)] for word in text.split())


def reranker(project):
    _save_summed(project, VECTORS[:, :1], "logits")
    project.file("pairs.tsv", "\n".join(["query\tpassage", *(f"w{n // 4}\t{t}" for n, t in enumerate(SENTENCES))]))
    data = {"validation": {"text": "pairs.tsv", "column": ["query", "passage"], "tokenizer": "tokenizer.json"}}
    return publish(project, "reranker", data=data, task="reranking")


def colours(project, **more):
    raw.save_colour_model(project)
    raw.write_colours(project)
    return publish(project, "colours", data=raw.colour_data(resize=16, crop=16), task="classification", **more)


def slow(project):
    """It gives each row's number back, after multiplying two squares whose side is the largest of those."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
        slow (float[batch, 1] x) => (float[batch, 1] y) {
            most = ReduceMax <axes = [1], keepdims = 0> (x)
            largest = ReduceMax <keepdims = 1> (most)
            one = Constant <value = float {1}> ()
            size = Max(largest, one)
            side = Cast <to = 7> (size)
            shape = Concat <axis = 0> (side, side)
            square = ConstantOfShape(shape)
            product = MatMul(square, square)
            nothing = ReduceSum <keepdims = 0> (product)
            y = Add(x, nothing)
        }""")
    project.use(model, lambda count, seed: {"x": np.random.default_rng(seed).random((count, 1), np.float32)})
    return publish(project, "slow", data={"validation": {"npz": "calibration.npz"}}, task="none")
