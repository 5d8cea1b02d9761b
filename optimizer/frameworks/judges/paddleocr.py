"""PaddleOCR: the predictor that PaddleX builds from a model's `inference.yml`."""

import os
from typing import Any

import numpy as np

from optimizer.frameworks.judges import Case, Judge
from optimizer.runtime import Feed
from optimizer.runtime.preprocess.images import PIXELS
from optimizer.runtime.tasks.classification import Classification


class _Intercepted(Exception):
    """Carries the input that the predictor was about to run."""


def load(case: Case) -> Judge:
    # It would otherwise look for its model hosts.
    os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"
    import paddlex

    config, task = case.files.settings("inference.yml"), case.processor.task
    steps = {name: given or {} for step in config["PreProcess"]["transform_ops"] for name, given in step.items()}
    # PaddleX takes a detector's limit from its caller, and not from the file.
    limit = {key: value for key, value in steps.get("DetResizeForTest", {}).items() if key.startswith("limit_")}
    limit = {"limit_type": "min"} | limit if "limit_side_len" in limit else limit
    folder = str(case.request.source.path)
    predictor = paddlex.create_predictor(config["Global"]["model_name"], model_dir=folder, device="cpu", **limit)
    run = predictor.runner

    def predict(image: Any, runner: Any, **settings: Any) -> Any:
        predictor.runner = runner
        return next(iter(predictor(np.asarray(image)[..., ::-1].copy(), **settings)))

    def intercept(x: Any) -> None:
        raise _Intercepted(x[0])

    def prepare(image: Any) -> Feed:
        try:
            predict(image, intercept)
        except _Intercepted as found:
            return {PIXELS: found.args[0]}
        raise RuntimeError("the predictor did not run its model")

    def result(image: Any, feed: Feed) -> Any:
        found = predict(image, lambda x: run(x=[feed[PIXELS]]), topk=len(case.files.classes()))
        return np.array(found["scores"])[np.argsort(found["class_ids"])]

    classifies = isinstance(task, Classification) and bool(case.files.classes())
    return Judge(prepare, result if classifies else None)
