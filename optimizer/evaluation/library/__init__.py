"""Our FP32 release against the model's own library, from raw items to results.

Each stage is compared by itself. Once the pixels agree to within rounding, the library's model gets ours, so that the
results can be held to the tolerance of the export.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from optimizer.evaluation.library.inputs import Difference, compare_inputs
from optimizer.evaluation.library.results import compare_results
from optimizer.frameworks import ModelRefusal
from optimizer.frameworks.judges import Judge
from optimizer.frameworks.stated import PREPROCESSING, RESULTS
from optimizer.runtime import InputError, Signature, np
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.preprocess import conform
from optimizer.runtime.preprocess.images import PIXELS, image_input

BATCHING = "batching"
# Attention over more tokens than this would take the run's memory, so a longer text is judged by its tokens alone.
_MOST_TOKENS = 1100


@dataclass
class Findings:
    # For each stage, how many items were the same on both sides.
    same: dict[str, int] = field(default_factory=lambda: {PREPROCESSING: 0, RESULTS: 0})
    difference: Difference | None = None
    # The item that it is of.
    item: str = ""
    # The type of error with which the library last failed.
    failure: str = ""


@dataclass(frozen=True)
class Comparison:
    judge: Judge
    predictor: Predictor
    inputs: Signature
    # The keys of the preprocessor that the recipe states.
    stated: Collection[str]
    tolerance: float
    findings: Findings = field(default_factory=Findings)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the library's answer, or None if it fails, as it may on an item that the model cannot hold."""
        try:
            return function(*arguments)
        except Exception as error:
            print(f"The library fails on it: {error!r}")
            self.findings.failure = type(error).__name__
            return None

    def _library_result(self, item: Any) -> Any:
        """Compare an item's inputs, and return the library's result if it has one."""
        preprocessor, judge = self.predictor.processor.preprocessor, self.judge
        ours = conform(next(preprocessor.prepare([item], self.inputs)), self.inputs).feed
        if (theirs := self._ask(judge.prepare, item)) is None:
            return None
        difference = compare_inputs(preprocessor, self.inputs, ours, theirs, self.stated, judge.prepare)
        self.findings.difference = difference
        self.findings.same[PREPROCESSING] += difference is None
        if difference or judge.result is None or np.size(theirs.get("input_ids", ())) > _MOST_TOKENS:
            return None
        if PIXELS in theirs and (image := image_input(self.inputs)):
            theirs = {PIXELS if name == image.name else name: array for name, array in ours.items()}
        return self._ask(judge.result, item, theirs)

    def _compare_results(self, items: Mapping[str, Any], wanted: Mapping[str, Any], stage: str) -> None:
        task, findings = self.predictor.processor.task, self.findings
        for name, ours in zip(wanted, self.predictor.decode([items[name] for name in wanted]), strict=True):
            if problem := compare_results(task, ours, wanted[name], self.tolerance):
                findings.item, findings.difference = name, Difference(stage, problem)
                return

    def run(self, items: Mapping[str, Any]) -> Findings:
        """Compare each item alone, by its description, and then all in one batch. It stops at the first difference."""
        findings, wanted = self.findings, {}
        for name, item in items.items():
            print(f"Judging {name}")
            findings.item = name
            try:
                if (result := self._library_result(item)) is not None:
                    self._compare_results(items, {name: result}, RESULTS)
                    findings.same[RESULTS] += findings.difference is None
                    wanted[name] = result
            except InputError as error:
                # To refuse an item is no wrong result. But any text can be cut to what the model holds.
                print(f"The release refuses it: {error}")
                if isinstance(error, ModelRefusal) and self.predictor.processor.preprocessor.kind == "text":
                    findings.difference = Difference(PREPROCESSING, str(error), ("max_length",))
            if findings.difference:
                return findings
        # `predict` runs items one by one where they share no batch.
        with suppress(InputError):
            self._compare_results(items, wanted, BATCHING)
        return findings
