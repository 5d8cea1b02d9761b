"""Searches in BEIR's layout, by an embedder that sums its words' vectors."""

import json
import tracemalloc

import numpy as np
import pytest

import optimizer
from optimizer import GateError, InputError
from optimizer.runtime.metrics.retrieval import Search
from optimizer.runtime.tasks.embedding import Embedding
from tests.support import pretrained
from tests.support.heads import AGAINST_RIGHT
from tests.support.server import VECTORS, WORDS, embedded, embedder

DATA = {"validation": {"beir": "beir", "tokenizer": "tokenizer.json"}}
COMPARED = "[build, {regression: {max_slowdown: null, max_growth: null, seconds: 0.02%s}}]"


def write_beir(project, words=WORDS[2:], judged=True):
    """Each query has a few words of one document, which is relevant to it, as is the next."""
    random = np.random.default_rng(0)
    documents = {f"d{number}": " ".join(random.choice(words, 6)) for number in range(120)}
    queries = {f"q{number}": " ".join(documents[f"d{number}"].split()[:5]) for number in range(30)}
    relevant = {f"q{number}": {f"d{number}", f"d{number + 1}"} for number in range(30)}
    for name, texts in (("corpus", documents), ("queries", queries)):
        lines = (json.dumps({"_id": key, "title": "", "text": text}) for key, text in texts.items())
        project.file(f"beir/{name}.jsonl", "\r\n".join(lines).encode("utf-8-sig"))
    if judged:
        rows = (f"{query}\t{document}\t1" for query, own in relevant.items() for document in sorted(own))
        project.file("beir/qrels/test.tsv", "\n".join(["query-id\tcorpus-id\tscore", *rows, "q0\td99\t0"]))
    return queries, documents, relevant


def test_the_scores_and_the_prompts_are_sentence_transformers(project):
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    words = pretrained.WORDS[5:]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(pretrained.WORDS), initializer_range=0.2, **sizes)
    pretrained.save(project, transformers.BertModel, config, pretrained.tokenizer())
    prompts = {"query": f"{words[0]} ", "document": f"{words[1]} {words[2]} "}
    (library := SentenceTransformer(str(project.folder / "model"), prompts=prompts)).save(str(project.folder / "st"))
    wanted = InformationRetrievalEvaluator(*write_beir(project, words), write_csv=False)(library)
    gates = project.gates(project.run("[build]", model="st", data={"validation": {"beir": "beir"}}))
    for name in ("ndcg", "recall"):
        assert gates[name]["value"] == pytest.approx(wanted[f"cosine_{name}@10"], abs=1e-9)
    with optimizer.load(project.out) as engine:
        assert engine.predict([words[5]], prompt_name="query")[0] == pytest.approx(
            library.encode_query(words[5]), abs=1e-4
        )
        with pytest.raises(InputError, match=r"no prompt `qurey`\. Did you mean `query`"):
            engine.predict([words[5]], prompt_name="qurey")


@pytest.mark.parametrize("judged", [True, False])
def test_an_engine_that_ranks_otherwise_fails(project, judged):
    queries, documents, _ = write_beir(project, judged=judged)
    embedder(project)
    (project.folder / "model.onnx").rename(project.folder / "right.onnx")
    noisy = VECTORS * [1, 1, 1, 0, 0, 0, 0, 0]
    with pytest.raises(GateError) as raised:
        embedder(project, noisy, passes=AGAINST_RIGHT, data=DATA)
    gates = project.gates(raised.value.manifest)
    assert {name for name in ("ndcg", "recall") if name in gates and not gates[name]["passed"]} == (
        {"ndcg", "recall"} if judged else set()
    )

    def best(table):
        index = np.array([embedded(text, table) for text in documents.values()])
        scores = (
            np.array([embedded(text, table) for text in queries.values()]) @ index.T / np.linalg.norm(index, axis=1)
        )
        return map(set, np.argsort(-scores, axis=1)[:, :10])

    overlap = np.mean([len(ours & theirs) / 10 for ours, theirs in zip(best(noisy), best(VECTORS), strict=True)])
    if judged:
        assert gates["ndcg"]["interval"][0] < gates["ndcg"]["value"] < gates["ndcg"]["interval"][1]
    else:
        assert (gates["neighbour_recall"]["value"], gates["neighbour_recall"]["passed"]) == (
            pytest.approx(overlap),
            False,
        )


@pytest.mark.parametrize(("judged", "gate"), [(True, "index_ndcg"), (False, "index_neighbour_recall")])
def test_an_equally_good_model_in_another_space_cannot_search_the_old_index(project, judged, gate):
    write_beir(project, judged=judged)
    old = {"options": {"baseline": embedder(project, name="old", data=DATA)}, "data": DATA}
    embedder(project, VECTORS * 1.0001, passes=COMPARED % "", **old)
    assert project.gates(json.loads((project.folder / "embedder/manifest.json").read_text()))[gate]["passed"]
    with pytest.raises(GateError, match=r"an index that the baseline built.*reindex: true") as raised:
        embedder(project, VECTORS[:, ::-1], passes=COMPARED % "", **old)
    failed = {name for name, found in project.gates(raised.value.manifest).items() if not found["passed"]}
    assert gate in failed and all(name.startswith("index_") for name in failed)
    embedder(project, VECTORS[:, ::-1], passes=COMPARED % ", reindex: true", **old)
    with pytest.raises(GateError, match="another length than the baseline's"):
        embedder(project, np.tile(VECTORS, 2), passes=COMPARED % "", **old)


def test_with_no_queries_the_old_index_is_a_caveat(project):
    options = {"baseline": embedder(project, name="old")}
    release = embedder(project, VECTORS[:, ::-1], passes=COMPARED % "", options=options)
    assert "an index that the baseline built" in str(
        json.loads((release / "manifest.json").read_text())["engines"][0]["caveats"]
    )


def test_prompts_that_no_text_would_get_are_refused(project):
    write_beir(project)
    with pytest.raises(InputError, match="Name them: query, document"):
        embedder(project, data=DATA, task={"name": "embedding", "prompts": {"queries": "w1 "}})


def test_a_search_keeps_no_documents():
    def peak(count):
        search, vectors = Search(Embedding()), np.random.default_rng(0).standard_normal((count, 64))
        tracemalloc.start()
        for number, vector in enumerate(vectors):
            search.add(
                vector, vector, {"role": "document" if number > 9 else "query", "id": str(number), "relevant": []}
            )
        search.finish()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(20_000) < 1.1 * peak(4_000)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("corpus.jsonl", '{"_id": "d0", "text": "w1"}\n{"text": "w2"}', "corpus.jsonl:2: this is no record"),
        ("corpus.jsonl", '{"_id": "d0", "text": "w1"}\n{"_id": "d0", "text": "w2"}', "the id `d0` is on line 1 too"),
        ("qrels/test.tsv", "q0\td0\t1\nq77\td0\t1", "test.tsv:2: queries.jsonl has no query `q77`"),
        ("qrels/test.tsv", "q0\tx0\t1", "names no document"),
    ],
)
def test_a_damaged_collection_names_its_line(project, name, text, message):
    write_beir(project)
    project.file(f"beir/{name}", text)
    with pytest.raises(InputError, match=message):
        embedder(project, data=DATA)
