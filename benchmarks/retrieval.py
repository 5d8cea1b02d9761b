"""A search's scores beside Sentence Transformers' own evaluator, and the memory that a large collection takes.

python benchmarks/retrieval.py --data DIR --work DIR [cranfield] [memory]
"""

import json
import random
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

import measuring
import numpy as np
import onnx
import workloads
from contenders import run_rows

E5, PROMPTS = "intfloat/e5-small-v2", {"query": "query: ", "document": "passage: "}
_TABLE = """<ir_version: 9, opset_import: ["": 17]>
table (int64[batch, sequence] input_ids) => (float[batch, 384] embedding) {
    tokens = Gather(table, input_ids)
    embedding = ReduceMean<axes = [1], keepdims = 0>(tokens)
}"""


def _records(path: Path) -> dict[str, str]:
    records = map(json.loads, path.read_text().splitlines())
    return {each["_id"]: f"{each.get('title', '')} {each['text']}".strip() for each in records}


def _by_the_library(folder: Path) -> dict[str, Any]:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    relevant: dict[str, set[str]] = {}
    for query, document, score in map(str.split, (folder / "qrels/test.tsv").read_text().splitlines()[1:]):
        if float(score) > 0:
            relevant.setdefault(query, set()).add(document)
    queries, corpus = (_records(folder / f"{name}.jsonl") for name in ("queries", "corpus"))
    evaluator = InformationRetrievalEvaluator(queries, corpus, relevant, batch_size=8, write_csv=False)
    scores = evaluator(SentenceTransformer(E5, prompts=PROMPTS))
    return {"engine": "Sentence Transformers"} | {name: scores[f"cosine_{name}@10"] for name in ("ndcg", "recall")}


def cranfield(given: Namespace) -> None:
    folder, task = given.data / "cranfield", {"name": "embedding", "prompts": PROMPTS}
    data = {"calibration": {"beir": folder, "limit": 128}, "validation": {"beir": folder}}
    limits = {"metrics": {"ndcg": {"max_drop": 1}, "recall": {"max_drop": 1}, "neighbour_recall": {"min": 0}}}
    passes = ["simplify", "calibrate", "int8", "build", {"parity": limits}]
    recipe = workloads.write_recipe(given.work / "e5.yaml", model=f"hf://{E5}", task=task, data=data, passes=passes)
    scores = measuring.optimize(recipe)[0]["engines"][0]["metrics"]
    fp32 = {"engine": "FP32"} | {name: scores[f"reference_{name}"] for name in ("ndcg", "recall")}
    int8 = {"engine": "INT8"} | {name: scores[name] for name in limits["metrics"]}
    measuring.print_table([_by_the_library(folder), fp32, int8])


def memory(given: Namespace) -> None:
    """Cranfield's queries, among documents that are a few words of its abstracts. The embedder is only a table."""
    model, table = onnx.parser.parse_model(_TABLE), np.random.default_rng(0).standard_normal((30522, 384), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, given.work / "table.onnx")
    words, rows = " ".join(_records(given.data / "cranfield/corpus.jsonl").values()).split(), []
    for count in (10_000, 100_000):
        shutil.copytree(
            given.data / "cranfield",
            folder := given.work / f"beir-{count}",
            dirs_exist_ok=True,
            copy_function=shutil.copyfile,
        )
        starts = enumerate(random.Random(0).choices(range(len(words)), k=count))
        lines = (json.dumps({"_id": str(number), "text": " ".join(words[at : at + 3])}) for number, at in starts)
        (folder / "corpus.jsonl").write_text("\n".join(lines))
        data = {"validation": {"beir": folder, "batch_size": 64, "tokenizer": f"hf://{E5}"}}
        recipe = given.work / f"{count}.yaml"
        workloads.write_recipe(recipe, model="table.onnx", task="embedding", data=data, passes=["build"])
        # The other steps import Transformers, whose peak would hide these two.
        measuring.optimize(recipe)
        peak = measuring.optimize(recipe, "--rerun", "reference", "--rerun", "parity")[1]
        rows.append({"documents": count, "peak MB": peak / 1e6})
    measuring.print_ratios(rows)


if __name__ == "__main__":
    run_rows(measuring.arguments(__doc__, ["cranfield", "memory"]), globals())
