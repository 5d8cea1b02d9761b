"""A Transformers model, and what follows it there: a pipeline's last step, `post_process` or `generate`."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers
from transformers.pipelines.text_classification import ClassificationFunction

from optimizer.frameworks.huggingface import call_tower
from optimizer.frameworks.judges import Case, Judge
from optimizer.frameworks.pretrained import load_pretrained
from optimizer.runtime import Array, Feed
from optimizer.runtime.boxes import Boxes
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.processor import Processor

# Two tokens whose scores are this near may change places by rounding.
_TIE = 1e-3
# The tags that its pipeline joins into entities.
_GROUPED_TAGS = re.compile(r"[BI]-.+|[^-_]+")


@dataclass(frozen=True)
class _Results:
    """A method for each task, which takes an item and its inputs."""

    case: Case
    model: Any
    # The image processor, or the tokenizer.
    processor: Any
    task: Any

    def _inputs(self, feed: Feed) -> dict[str, Any]:
        accepted = inspect.signature(self.model.forward).parameters
        return {name: torch.tensor(array) for name, array in feed.items() if name in accepted}

    def _run(self, feed: Feed) -> Any:
        with torch.no_grad():
            return self.model(**self._inputs(feed))

    def classification(self, item: Any, feed: Feed) -> Array:
        config, outputs = self.model.config, self._run(feed)
        ours = {"activation", "multi_label"} & set(self.case.task_stated) or (
            self.task.multi_label and not config.problem_type
        )
        # By number, since two classes may have one name.
        config.id2label = dict(enumerate(range(outputs.logits.shape[1])))
        step = transformers.TextClassificationPipeline(model=self.model, tokenizer=None, device="cpu").postprocess
        found = step(
            outputs,
            function_to_apply=ClassificationFunction(self.task.activation) if ours else None,
            top_k=None,
            _legacy=False,
        )
        return np.array([each["score"] for each in sorted(found, key=lambda each: each["label"])])

    def regression(self, item: Any, feed: Feed) -> Array:
        return np.asarray(self._run(feed).logits[0])

    def reranking(self, item: Any, feed: Feed) -> float:
        logits = self._run(feed).logits[0]
        score = logits[-1] - logits[0] if len(logits) == 2 else logits[0]
        return float({"sigmoid": torch.sigmoid, "tanh": torch.tanh}.get(self.task.activation, float)(score))

    def embedding(self, item: Any, feed: Feed) -> Array | None:
        if tower := self.case.request.tower:
            with torch.no_grad():
                return np.asarray(call_tower(self.model, tower, self._inputs(feed))[0])
        outputs, pooling = self._run(feed), self.case.request.options.pooling or self.task.pooling
        if pooling is None:
            return np.asarray(outputs[self.task.output][0]).ravel()
        tokens = outputs.get(self.task.output, outputs[0])[0]
        tokens = tokens[feed["attention_mask"][0] != 0] if "attention_mask" in feed else tokens
        pooled = {"mean": tokens.mean(0), "cls": tokens[0], "max": tokens.amax(0), "lasttoken": tokens[-1]}
        return None if self.case.files.modules or pooling not in pooled else np.asarray(pooled[pooling])

    def detection(self, image: Any, feed: Feed) -> Boxes:
        post_process, most = self.processor.post_process_object_detection, self.task.max_detections
        stated = "max_detections" in self.case.task_stated
        settings = {"top_k": most} if stated and "top_k" in inspect.signature(post_process).parameters else {}
        (found,) = post_process(self._run(feed), self.task.threshold, target_sizes=[image.size[::-1]], **settings)
        boxes = Boxes(*(found[name].numpy() for name in ("boxes", "scores", "labels"))).best_first()
        boxes = boxes[:most] if stated else boxes
        return boxes.clipped(image.height, image.width) if "clip" in self.case.task_stated and self.task.clip else boxes

    def segmentation(self, image: Any, feed: Feed) -> Array:
        post_process = self.processor.post_process_semantic_segmentation
        return np.asarray(post_process(self._run(feed), target_sizes=[image.size[::-1]])[0])

    def token_classification(self, text: str, feed: Feed) -> list[dict[str, Any]] | None:
        offsets = self.processor(text, return_offsets_mapping=True, add_special_tokens=False)["offset_mapping"]
        one_window = len(offsets) + self.processor.num_special_tokens_to_add() <= feed["input_ids"].shape[1]
        # Its pipeline finds a word's end by the length of its tokens, and counts a character once for each byte.
        if not one_window or not text.isascii() or len({start for start, _ in offsets}) < len(offsets):
            return None
        pipeline = transformers.TokenClassificationPipeline(model=self.model, tokenizer=self.processor, device="cpu")
        found = pipeline(text, aggregation_strategy=self.task.aggregation)
        return [
            {"label": each["entity_group"], "text": text[each["start"] : each["end"]].lstrip(), "score": each["score"]}
            for each in found
        ]

    def transcript(self, item: Any, feed: Feed) -> str:
        text = self.processor.decode(self._run(feed).logits[0].argmax(-1))
        return " ".join(re.sub("</?s>", "", text).split())

    def generation(self, item: Any, feed: Feed) -> str | None:
        gaps, starts = [np.inf], []

        def record_step(tokens: Any, scores: Any) -> Any:
            starts.append(tokens.shape[1])
            gaps.append(float(-scores[0].topk(2).values.diff()))
            return scores

        inputs = self._inputs({name: array for name, array in feed.items() if name != "token_type_ids"})
        settings = {"do_sample": False, "max_new_tokens": self.case.new_tokens, "logits_processor": [record_step]}
        if "force_unique_generate_call" in inspect.signature(self.model.generate).parameters:
            # Whisper's would start again wherever a token is numbered like a timestamp.
            settings["force_unique_generate_call"] = True
        tokens = self.model.generate(**inputs, **settings, return_dict_in_generate=False)[0, starts[0] :]
        tidy = self.task.clean_up_spaces if "clean_up_spaces" in self.case.task_stated else None
        text = self.processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=tidy)
        return None if min(gaps) < _TIE else str(text)


def _comparable(case: Case, processor: Any) -> Processor:
    """Return ours, set to the library's way where that is all the library has."""
    task, preprocessor = case.processor.task, case.processor.preprocessor
    if isinstance(preprocessor, ImagePreprocessor):
        preprocessor = replace(preprocessor, placement="stretch")
    if task.name == "token-classification":
        # It knows where a word begins only from WordPiece's marks.
        knows_words = getattr(processor.backend_tokenizer.model, "continuing_subword_prefix", None)
        task = task if knows_words else replace(task, aggregation="simple")  # type: ignore[call-arg]
    return replace(case.processor, task=task, preprocessor=preprocessor)


def _method_name(case: Case, processor: Any, labels: list[str]) -> str | None:
    """Return the method of `_Results` for the task. None if the library has no result of that kind."""
    task: Any = case.processor.task
    if {"layout", "output", "outputs", "vocabulary", "blank", "tokenizer", "normalized"} & set(case.task_stated):
        return None
    if case.request.generates:
        return "generation"
    match task.name:
        case "classification" | "regression" | "reranking" if task.output == "logits":
            return str(task.name)
        case "embedding":
            return "embedding"
        case "detection" if hasattr(processor, "post_process_object_detection"):
            return "detection"
        case "segmentation" if hasattr(processor, "post_process_semantic_segmentation") and task.threshold is None:
            return "segmentation"
        case "token-classification" if processor.is_fast and list(task.labels) == labels:
            return "token_classification" if all(map(_GROUPED_TAGS.fullmatch, labels)) else None
        case "speech-recognition":
            return "transcript"
    return None


def with_results(judge: Judge, case: Case, processor: Any, tokenizer: Callable[[], Any]) -> Judge:
    model, _ = load_pretrained(case.request)
    names = model.config.id2label or {}
    labels = [str(names.get(number, number)) for number in range(len(names))]
    if (name := _method_name(case, processor, labels)) is None:
        return judge
    ours = _comparable(case, processor)
    if processor is None and name in ("generation", "transcript"):
        processor = tokenizer()
    results = _Results(case, model, processor, ours.task)
    return replace(judge, result=getattr(results, name), processor=ours, labels=labels)
