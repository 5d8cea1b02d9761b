"""Other people's clients, unchanged."""

import csv
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import openai
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import optimizer
from optimizer.runtime.activations import sigmoid
from tests.support.programs import tool
from tests.support.server import SENTENCES, digest, embedded

pytestmark = pytest.mark.xdist_group("server")


def tensor(name, array, datatype, **options):
    return triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array, **options)


@pytest.fixture
def client(several):
    with triton.InferenceServerClient(f"127.0.0.1:{several.port}") as client:
        yield client


@pytest.fixture
def images(several):
    ((name, array),) = several.project.samples.items()
    ((output, expected),) = several.project.expected.items()
    return name, array, output, expected


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritons_client_gets_the_engines_outputs(several, client, images, binary, compression):
    name, array, output, expected = images
    given, wanted = [tensor(name, array[:3], "FP32", binary_data=binary)], [triton.InferRequestedOutput(output, binary)]
    reply = client.infer("cnn", given, "1", wanted, "seven", request_compression_algorithm=compression)
    assert np.allclose(reply.as_numpy(output), expected[:3], atol=1e-5)
    assert reply.get_response()["id"] == "seven"
    assert reply.get_response()["parameters"]["release"] == digest(several.project.folder / "cnn")


def test_tritons_client_reads_metadata_and_classes(client, images):
    name, array, output, expected = images
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("colours-raw")
    assert not client.is_model_ready("absent") and not client.is_model_ready("cnn", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("cnn")["inputs"] == [
        {"name": name, "datatype": "FP32", "shape": [-1, *array.shape[1:]]}
    ]
    assert client.get_model_config("cnn")["input"][0]["dims"] == list(array.shape[1:])
    assert {"embedder", "embedder-raw"} < {row["name"] for row in client.get_model_repository_index()}
    best = client.infer(
        "cnn", [tensor(name, array[:4], "FP32")], outputs=[triton.InferRequestedOutput(output, class_count=2)]
    )
    assert [int(row[0].split(b":")[1]) for row in best.as_numpy(output)] == expected[:4].argmax(axis=1).tolist()


def test_tritons_client_sends_raw_items_as_to_our_triton_package(several, client):
    def results(name, rows):
        reply = client.infer(f"{name}-raw", [tensor("item", np.array(rows, object), "BYTES")])
        return [json.loads(text) for (text,) in reply.as_numpy("result")]

    file = several.project.folder / "images/green/1.png"
    with optimizer.load(several.project.folder / "colours") as engine:
        assert results("colours", [[file.read_bytes()]]) == engine.predict([file])
    assert results("reranker", [[b"w1", b"w2 w3"]]) == pytest.approx([embedded("w1 w2 w3")[0]], abs=1e-5)
    with pytest.raises(InferenceServerException, match=r"item\[0\]: it is no image"):
        results("colours", [[str(file).encode()]])
    with pytest.raises(InferenceServerException, match="`item` is not UTF-8"):
        results("embedder", [[b"caf\xe9"]])


def test_what_tritons_client_asks_for_is_obeyed_or_refused(client, images):
    name, array, *_ = images
    good = [tensor(name, array[:1], "FP32")]
    for pattern, given, options in (
        ("`parameters.sequence_id` is not supported", good, {"sequence_id": 3}),
        ("is no output of `cnn`", good, {"outputs": [triton.InferRequestedOutput("absent")]}),
        (r"is FP64 \[1, .*Give FP32 \[-1, ", [tensor(name, array[:1].astype(float), "FP64")], {}),
        ("has no input `other`", [tensor("other", array[:1], "FP32")], {}),
        ("has 0 items", [tensor(name, array[:0], "FP32")], {}),
    ):
        with pytest.raises(InferenceServerException, match=pattern):
            client.infer("cnn", given, **options)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"data": [1.5, 2]}, "not all INT64"),
        ({"data": [1, 2, 3]}, "cannot reshape"),
        ({"data": [[1], [2, 3]]}, "cannot be read"),
        ({"shape": [-1, 2]}, "whole numbers"),
        ({"datatype": "INT65"}, "no datatype"),
        ({"parameters": {"binary_data_size": 16}}, "0 bytes left"),
        ({"parameters": {"shared_memory_region": "a"}}, "not supported"),
        ({"data": [1, 999]}, "the engine fails on"),
    ],
)
def test_a_malformed_tensor_is_named(several, change, said):
    ids, mask = (
        {"name": n, "datatype": "INT64", "shape": [1, 2], "data": [1, 1]} for n in ("input_ids", "attention_mask")
    )
    reply = several.call("/v2/models/embedder/infer", {"inputs": [ids | change, mask]})
    assert reply.status == 400 and said in reply.json["error"]


def test_perf_analyzer_measures_it(several, tmp_path):
    program = tool("perf_analyzer", "perf/bin")
    environment = os.environ | {"LD_LIBRARY_PATH": str(program.parents[1] / "nvidia/cuda_runtime/lib")}
    command = [program, "-m", "cnn", "-u", f"127.0.0.1:{several.port}", "--concurrency-range", "4", "-b", "2"]
    command += ["--measurement-interval", "300", "--stability-percentage", "900", "-f", tmp_path / "report.csv"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0


@pytest.fixture
def embed(several):
    with openai.OpenAI(base_url=f"{several.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8, "user": "u"}])
def test_openais_client_embeds(embed, options):
    reply = embed.embeddings.create(model="embedder", input=SENTENCES, **options)
    assert np.allclose([row.embedding for row in reply.data], list(map(embedded, SENTENCES)), atol=1e-5)
    assert [row.index for row in reply.data] == list(range(len(SENTENCES)))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == len(" ".join(SENTENCES).split())


def test_openais_client_gets_its_own_errors(embed):
    assert {model.id for model in embed.models.list()} == {"cnn", "embedder", "reranker", "colours"}
    assert embed.models.retrieve("embedder").task == "embedding"
    with pytest.raises(openai.NotFoundError, match="Did you mean `embedder`") as raised:
        embed.embeddings.create(model="embeder", input="w1")
    assert raised.value.code == "model_not_found"
    for parameter, given in (
        ("dimensions", {"dimensions": 4}),
        ("input", {"input": [[1, 2]]}),
        ("input", {"input": []}),
        ("input", {"input": ""}),
        ("model", {"model": "reranker"}),
        ("truncate", {"extra_body": {"truncate": False}}),
    ):
        with pytest.raises(openai.BadRequestError) as raised:
            embed.embeddings.create(**{"model": "embedder", "input": "w1"} | given)
        assert raised.value.param == parameter


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_client_reranks(several, kind):
    client, scores = kind("none", base_url=several.url), np.array([embedded(f"w1 {t}")[0] for t in SENTENCES])
    reply = client.rerank(model="reranker", query="w1", documents=SENTENCES, top_n=3)
    assert [row.index for row in reply.results] == np.argsort(-scores)[:3].tolist()
    assert [row.relevance_score for row in reply.results] == pytest.approx(sigmoid(np.sort(scores)[::-1][:3]), abs=1e-5)
    with pytest.raises(cohere.BadRequestError, match="`max_tokens_per_doc` is 2"):
        cut = {"additional_body_parameters": {"max_tokens_per_doc": 2}}
        client.rerank(model="reranker", query="w1", documents=["w2"], request_options=cut)
    with pytest.raises(cohere.NotFoundError):
        client.rerank(model="absent", query="w1", documents=["w2"])


def test_coheres_first_version_returns_documents_and_needs_no_model(several):
    client = cohere.Client("none", base_url=several.url)
    (row,) = client.rerank(query="w1", documents=[{"text": "w2", "id": "a"}], return_documents=True).results
    assert (row.document.text, row.document.id) == ("w2", "a")


def test_each_of_many_clients_gets_its_own_answer(several):
    def ask(number):
        if number % 5 == 0:
            return several.call("/predict/embedder", {"items": ["w1", 7]}).json["error"]
        return several.predict("embedder", [SENTENCES[number % len(SENTENCES)]])[0]

    with ThreadPoolExecutor(32) as pool:
        for number, answer in enumerate(pool.map(ask, range(400))):
            if number % 5 == 0:
                assert answer.startswith("items[1]: an item must be a text")
            else:
                assert answer == pytest.approx(embedded(SENTENCES[number % len(SENTENCES)]), abs=1e-5)
