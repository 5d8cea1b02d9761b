"""`/predict`, and what any request may hold."""

import base64
import gzip
import io
import json
import socket

import httpx2
import numpy as np
import pytest
from PIL import Image

import optimizer
from tests.support import photos
from tests.support.server import digest, embedded

pytestmark = pytest.mark.xdist_group("server")


def test_a_file_comes_as_the_body_as_a_form_or_in_base64(several):
    file = several.project.folder / "images/blue/2.png"
    with optimizer.load(several.project.folder / "colours") as engine:
        wanted, best = engine.predict([file]), engine.predict([file], top_k=1)
    content, encoded = file.read_bytes(), base64.b64encode(file.read_bytes()).decode()
    reply = several.call("/predict/colours", content, content_type="application/x-www-form-urlencoded")
    assert reply.json == {"results": wanted}
    assert reply.getheader("optimize-release") == digest(several.project.folder / "colours")
    assert several.call("/predict/colours?top_k=1", content).json["results"] == best
    assert httpx2.post(f"{several.url}/predict/colours", files={"file": content}, trust_env=False).json() == reply.json
    for item in (encoded, f"data:image/png;base64,{encoded}", base64.encodebytes(content).decode()):
        assert several.predict("colours", [item], top_k="all") == wanted


@pytest.mark.parametrize("body", [b"w1 w2", "w1 w2".encode("utf-16"), '\ufeff {"items": ["w1 w2"]}\r\n'.encode()])
def test_a_text_comes_as_people_save_it(several, body):
    assert several.call("/predict/embedder", body, content_type="text/plain").json["results"][0] == pytest.approx(
        embedded("w1 w2"), abs=1e-5
    )


def test_arrays_come_as_json_or_as_a_file(several):
    ((array,), (expected,)) = several.project.samples.values(), several.project.expected.values()
    np.save(file := io.BytesIO(), array[0])
    (wanted,) = several.predict("cnn", [array[0].tolist()])
    assert several.call("/predict/cnn", file.getvalue()).json["results"] == [wanted]
    assert wanted[0]["label"] == str(expected[0].argmax())


def test_nothing_is_opened_as_a_path_or_a_url(several):
    folder = several.project.folder
    np.save(folder / "sample.npy", next(iter(several.project.samples.values()))[0])
    with socket.create_server(("127.0.0.1", 0)) as trap:
        trap.setblocking(False)
        url = f"http://127.0.0.1:{trap.getsockname()[1]}/a.png"
        for model, path in (("colours", folder / "images/red/0.png"), ("cnn", folder / "sample.npy")):
            for name in (str(path), path.as_uri(), url):
                rows = {"name": "item", "datatype": "BYTES", "shape": [1, 1], "data": [name]}
                bodies = [name.encode(), *({"items": [item]} for item in (name, [name], {"path": name}, {"x": name}))]
                assert {several.call(f"/predict/{model}", body).status for body in bodies} == {400}
                assert several.call(f"/v2/models/{model}-raw/infer", {"inputs": [rows]}).status == 400
        with pytest.raises(BlockingIOError):
            trap.accept()
    assert "opens no path or URL" in several.call("/predict/colours", {"items": ["a.png"]}).json["error"]


def two_pages():
    photos.photo(9, 9).save(file := io.BytesIO(), "TIFF", save_all=True, append_images=[photos.photo(9, 9)])
    return file.getvalue()


def packed_zeros():
    np.savez_compressed(file := io.BytesIO(), x=np.zeros(2**22, np.uint8))
    return file.getvalue()


@pytest.mark.parametrize(
    ("model", "body", "headers", "status", "said"),
    [
        ("embedder", b"w1 " * 2**19, {}, 413, "--max-body"),
        ("embedder", gzip.compress(b"w1 " * 2**22), {"content_encoding": "gzip"}, 413, "--max-body"),
        ("embedder", b"w1", {"content_encoding": "gzip"}, 400, "not gzip"),
        ("embedder", gzip.compress(b"w1 w2")[:-9], {"content_encoding": "gzip"}, 400, "one whole stream"),
        ("embedder", b"w1", {"content_encoding": "br"}, 415, "encoding is br"),
        ("embedder", {"items": ["w1"] * 65}, {}, 413, "--max-items"),
        ("embedder", {"items": []}, {}, 400, "has 0 items"),
        ("embedder", b"", {}, 400, "empty"),
        ("embedder", b'{"items": ["w1"', {}, 400, "not JSON"),
        ("embedder", b'{"items": ["\\ud800"]}', {}, 400, "not JSON"),
        ("embedder", b'{"items":' + b"[" * 5000, {}, 400, "not JSON"),
        ("embedder", b'["w1"]', {"content_type": "application/json"}, 400, "must be"),
        ("embedder", {"item": ["w1"]}, {}, 400, "`items` is missing"),
        ("embedder", {"items": ["w1"], "topk": 1}, {}, 400, "Did you mean `top_k`"),
        ("embedder", {"items": ["w1"], "top_k": 1}, {}, 400, "`top_k` is for a classifier"),
        ("embedder", b"--a", {"content_type": "multipart/form-data"}, 400, "not multipart"),
        ("colours", photos.encoded(Image.new("1", (9000, 8000)), "PNG"), {}, 400, "--max-pixels"),
        ("colours", photos.encoded(photos.photo(9, 9), "EPS"), {}, 400, "no image"),
        ("colours", photos.encoded(photos.photo(90, 90))[:-300], {}, 400, "cannot be read as an image"),
        ("colours", {"items": [7]}, {}, 400, "Send the content of a JPEG"),
        ("colours", two_pages(), {}, 400, "Send each as an item"),
        ("cnn", packed_zeros(), {}, 400, "unpacks to over"),
        ("cnn", {"items": [["a" * 10_000, *[0] * 10_000]]}, {}, 400, "unpacks to over"),
        ("colours", photos.encoded(Image.new("1", (400_000, 1)), "PNG"), {}, 400, "once it is resized"),
        ("absent", b"w1", {}, 404, "no model `absent`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_why(several, model, body, headers, status, said):
    reply = several.call(f"/predict/{model}", body, **headers)
    assert (reply.status, said in reply.json["error"]) == (status, True), reply.json


def test_a_body_of_no_stated_length_is_limited_too(several):
    pieces = (b"w1 " * 2**14 for _ in range(64))
    assert httpx2.post(f"{several.url}/predict/embedder", content=pieces, trust_env=False).status_code == 413


def test_another_sites_page_is_refused(several):
    assert several.call("/v1/models", origin=several.url).status == 200
    assert several.call("/v1/models", host=f"localhost:{several.port}").status == 200
    assert several.call("/predict/embedder", b"w1", origin="https://other.example").status == 403
    assert several.call("/v1/models", host="rebound.example").status == 403


def test_metrics_count_requests_items_and_batches(several):
    names = ("optimize_items_total", "optimize_batch_size_sum", "optimize_request_seconds_count")
    before = [several.metric(name, model="reranker") for name in names]
    several.predict("reranker", [["w1", "w2"]] * 3)
    assert several.call("/predict/reranker", json.dumps({"items": ["w1"]}).encode()).status == 400
    assert [several.metric(name, model="reranker") - was for name, was in zip(names, before, strict=True)] == [3, 3, 2]
    assert several.metric("optimize_requests_total", model="reranker", route="/predict/{name}", status="400") == 1
    assert several.metric("optimize_release_info", digest=digest(several.project.folder / "reranker")) == 1
    assert "Did you mean `POST /v1/embeddings`" in several.call("/v1/embedding", {}).json["error"]["message"]
