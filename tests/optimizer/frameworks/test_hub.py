"""The real client, against a small hub on loopback."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest

from tests.support import graphs, raw

COMMIT = "c" * 40


@pytest.fixture
def hub(isolated):
    """Serves the folder `hub`. Returns a function that runs a recipe, given the names that get 403."""
    refused = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            path = isolated.folder / "hub" / name
            content, headers = b"", {"X-Repo-Commit": COMMIT}
            if refused.get(name) == "hang up":
                self.close_connection = True
                return content
            if name in refused or "*" in refused:
                self.send_response(403)
                headers = refused.get(name, {})
            elif path.is_file():
                self.send_response(200)
                content = path.read_bytes()
                headers["ETag"] = hashlib.sha256(content).hexdigest()
            else:
                self.send_response(404)
                headers["X-Error-Code"] = "EntryNotFound"
            for header in (headers | {"Content-Length": len(content)}).items():
                self.send_header(*header)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    def run(refusals, **recipe):
        refused.update(refusals)
        isolated.file("hub/config.json", "{}")
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(isolated.folder / "hf")}
        return isolated.write("[build]", **recipe).spawn(env=os.environ | environment)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield run
        server.shutdown()


@pytest.mark.parametrize("refusals", [{"tokenizer.json": {"X-Error-Code": "GatedRepo"}}, {"*": {}}])
def test_a_gated_repository_needs_a_token(isolated, hub, refusals):
    data = raw.use_moods(isolated)
    data["validation"]["tokenizer"] = f"hf://org/gated@{COMMIT}"
    done = hub(refusals, data=data)
    assert (done.returncode, "needs a token" in done.stderr) == (2, True), done.stderr


def test_external_weights_are_fetched_under_whatever_names_the_graph_has(isolated, hub):
    model = graphs.cnn()
    for number, tensor in enumerate(model.graph.initializer):
        onnx.external_data_helper.set_external_data(tensor, ("model.onnx.data", "model.onnx_data_1")[number % 2])
    onnx.save(model, isolated.file("hub/onnx/model.onnx", b""))
    done = hub({"model.safetensors": {}}, model="hf://org/large")
    assert done.returncode == 0, done.stderr


def test_a_file_that_gets_no_answer_is_not_an_absent_one(isolated, hub):
    name = "onnx/model.onnx"
    onnx.save(graphs.cnn(), isolated.file("hub/onnx/model.onnx", b""))
    done = hub({name: "hang up"}, model="hf://org/slow")
    assert (done.returncode, f"cannot be reached for org/slow, and {name}" in done.stderr) == (3, True), done.stderr
