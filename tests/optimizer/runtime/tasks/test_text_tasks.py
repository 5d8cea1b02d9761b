"""Embedding, reranking, entities and answers, by models that look each word up in a table."""

import json

import numpy as np
import onnx
import pytest
from sklearn.metrics import ndcg_score

from optimizer.runtime.errors import InputError
from tests.support.graphs import Net
from tests.support.heads import PLAIN
from tests.support.pairs import predict, rejected, validated
from tests.support.raw import save_tokenizer

WORDS = ["[PAD]", "[UNK]", "Ada", "Lovelace", "Paris", "in", "who", *(f"w{n}" for n in range(25))]
TOKENIZER = {"tokenizer": "tokenizer.json"}
RANDOM = np.random.default_rng(0)
SENTENCES = [" ".join(RANDOM.choice(WORDS[7:], 4)) for _ in range(60)]
VECTORS = RANDOM.standard_normal((len(WORDS), 8))
TAGS = ["O", "B-PER", "I-PER", "B-LOC"]


@pytest.fixture(autouse=True)
def tokenizer(project):
    save_tokenizer(project, WORDS)


def looked_up(table, finish):
    net = Net()
    ids, mask = (net.input(name, ["batch", "sequence"], np.int64) for name in ("input_ids", "attention_mask"))
    real = net.op("Unsqueeze", net.op("Cast", mask, to=onnx.TensorProto.FLOAT), [2])
    return net.model(**finish(net, net.op("Mul", net.op("Gather", np.asarray(table, float), ids), real)))


def summed(table, output):
    return looked_up(table, lambda net, tokens: {output: net.op("ReduceSum", tokens, [1], keepdims=0)})


def test_embeddings_keep_their_neighbours(project):
    project.file("texts.txt", "\n".join(SENTENCES))
    data = {"validation": {"text": "texts.txt"} | TOKENIZER}
    manifest, gates = validated(project, summed(VECTORS, "embedding"), data=data)
    assert (manifest["task"]["name"], {"neighbour_recall", "cosine"} <= gates) == ("embedding", True)
    assert predict(project, "w0 w1", "w2")[0] == pytest.approx(VECTORS[7] + VECTORS[8], abs=1e-5)
    noisy = summed(VECTORS + RANDOM.standard_normal(VECTORS.shape) * 0.3, "embedding")
    assert "neighbour_recall is" in rejected(project, summed(VECTORS, "embedding"), noisy, data=data)


def test_a_reranker_is_scored_by_query_as_scikit_learn_scores_it(project):
    scores = np.array([sum(VECTORS[WORDS.index(word), 0] for word in text.split()) for text in SENTENCES])
    labels = (scores + RANDOM.standard_normal(60)).reshape(12, 5).argsort(axis=1).argsort(axis=1) // 2
    rows = [f"q{n // 5}\twho\t{text}\t{labels.flat[n]}" for n, text in enumerate(SENTENCES)]
    project.file("pairs.tsv", "\n".join(["id\tquery\tpassage\tlabel", *rows]))
    spec = {"text": "pairs.tsv", "column": ["query", "passage"], "label": "label", "group": "id"} | TOKENIZER
    right = summed(VECTORS[:, :1], "logits")
    manifest, gates = validated(project, right, data={"validation": spec})
    assert (manifest["task"]["name"], {"ndcg", "mrr", "order_agreement"} <= gates) == ("reranking", True)
    assert project.gates(manifest)["ndcg"]["value"] == pytest.approx(ndcg_score(labels, scores.reshape(12, 5), k=10))
    assert predict(project, ("who", "w0")) == pytest.approx([VECTORS[6, 0] + VECTORS[7, 0]], abs=1e-5)
    failure = rejected(project, right, summed(VECTORS[:, 1:2], "logits"), data={"validation": spec})
    assert all(words in failure for words in ("ndcg fell", "order_agreement is"))
    alone = {"validation": spec | {"column": "query"}}
    project.fails(InputError, "reads a query with a passage", PLAIN, data=alone, task="reranking")


def tagger(tags):
    table = 8 * np.eye(4)[[TAGS.index(tags.get(word, "O")) for word in WORDS]]
    return looked_up(table, lambda net, tokens: {"logits": tokens})


@pytest.mark.parametrize(
    "saved", [lambda text: text.encode(), lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_entities_are_scored_from_conll_columns(project, saved):
    sentence = "Ada NNP B-PER\nLovelace NNP I-PER\nin IN O\nParis NNP B-LOC\n\n"
    project.file("dev.conll", saved("-DOCSTART- -X- O\n\n" + sentence * 20))
    recipe = {"data": {"validation": {"text": "dev.conll"} | TOKENIZER}}
    recipe["task"] = {"name": "token-classification", "labels": TAGS}
    tags = {"Ada": "B-PER", "Lovelace": "I-PER", "Paris": "B-LOC"}
    manifest, _ = validated(project, tagger(tags), **recipe)
    assert project.gates(manifest)["entity_f1"]["value"] == 1
    (entities,) = predict(project, "in  Paris Ada Lovelace")
    assert [(e["label"], e["text"], e["start"], e["end"]) for e in entities] == [
        ("LOC", "Paris", 4, 9),
        ("PER", "Ada Lovelace", 10, 22),
    ]
    assert "entity_f1 fell" in rejected(project, tagger(tags), tagger(tags | {"Lovelace": "B-PER"}), **recipe)


def answerer(first, last):
    table = 8.0 * np.array([[word == first, word == last] for word in WORDS])
    sides = {"start_logits": 0, "end_logits": 1}
    return looked_up(table, lambda net, tokens: {n: net.op("Gather", tokens, i, axis=2) for n, i in sides.items()})


def test_answers_are_scored_from_squad_and_found_beyond_the_first_window(project):
    answers = [{"text": "Ada Lovelace", "answer_start": 0}]
    paragraphs = [
        {"context": f"{text} Ada Lovelace in Paris", "qas": [{"id": str(n), "question": "who", "answers": answers}]}
        for n, text in enumerate(SENTENCES[:20])
    ]
    project.file("dev.json", json.dumps({"data": [{"title": "t", "paragraphs": paragraphs}]}))
    data = {"validation": {"text": "dev.json", "max_length": 9} | TOKENIZER}
    manifest, _ = validated(project, answerer("Ada", "Lovelace"), data=data)
    assert (manifest["task"]["name"], project.gates(manifest)["exact_match"]["value"]) == ("question-answering", 1)
    (answer,) = predict(project, ("who", "w1 " * 30 + "Ada Lovelace in Paris"))
    assert (answer["text"], answer["start"], answer["end"]) == ("Ada Lovelace", 90, 102)
    failure = rejected(project, answerer("Ada", "Lovelace"), answerer("Ada", "Paris"), data=data)
    assert all(words in failure for words in ("exact_match fell", "answer_f1 fell"))
