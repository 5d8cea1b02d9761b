"""Sentence Transformers: `encode` of an embedder, and `predict` of a cross-encoder."""

from typing import Any

import torch

from optimizer.frameworks.judges import Case, Judge
from optimizer.frameworks.sentence_modules import load_model
from optimizer.frameworks.stated.sentence_transformers import is_cross_encoder
from optimizer.runtime import Feed
from optimizer.runtime.preprocess.text import TextPreprocessor
from optimizer.runtime.tasks.classification import Classification
from optimizer.runtime.tasks.reranking import Reranking

_ACTIVATIONS = {"sigmoid": torch.nn.Sigmoid(), "tanh": torch.nn.Tanh(), "none": torch.nn.Identity()}


def _apply_recipe(model: Any, case: Case, ours: TextPreprocessor) -> None:
    for module in model:
        if case.request.options.pooling and hasattr(module, "pooling_mode"):
            module.pooling_mode = case.request.options.pooling
    if not hasattr(model[0], "processing_kwargs"):
        # A static embedder, which has no limit of its own.
        model[0].tokenizer.enable_truncation(case.length or ours.max_length, direction=ours.cut_side)
        return
    model.max_seq_length = case.text_limit(model.max_seq_length)
    case.apply_sides(model.tokenizer)
    if case.length or ours.pad == "max_length":
        text = model[0].processing_kwargs.setdefault("text", {})
        text |= {"padding": "max_length", "max_length": model.max_seq_length}


def load(case: Case) -> Judge:
    model, task, ours = load_model(case.request), case.processor.task, case.processor.preprocessor
    if not isinstance(ours, TextPreprocessor) or case.tokenizer is not case.files:
        raise ValueError("its items are not texts through its own tokenizer")
    _apply_recipe(model, case, ours)
    prompt = ours.prefix if "prefix" in case.stated else model.prompts.get(model.default_prompt_name)

    def prepare(item: Any) -> Feed:
        features = model.preprocess([item], prompt=prompt)
        return {name: value.reshape(1, -1).numpy() for name, value in features.items() if torch.is_tensor(value)}

    def embed(item: Any, feed: Feed) -> Any:
        return model.encode([item], prompt=prompt, convert_to_tensor=True).to_dense()[0].numpy()

    def score(item: Any, feed: Feed) -> Any:
        if isinstance(task, Reranking):
            stated = _ACTIVATIONS[task.activation or "none"] if "activation" in case.task_stated else None
            scores = model.predict([item], prompt=prompt, activation_fn=stated)[0]
            return float(scores) if scores.size == 1 else None
        logits = model.predict([item], prompt=prompt, activation_fn=_ACTIVATIONS["none"]).reshape(1, -1)
        return (task.activate(logits) if isinstance(task, Classification) else logits)[0]

    if is_cross_encoder(case.files):
        return Judge(prepare, score if task.name in ("reranking", "classification", "regression") else None)
    embeds = task.name == "embedding" and not {"output", "pooling"} & set(case.task_stated)
    return Judge(prepare, embed if embeds else None)
