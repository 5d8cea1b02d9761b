"""What a gate's `run` leaves for its `judge`, so that a new threshold needs no engine and the cache holds little.

NAME.evaluation  each engine's `Evaluation`, which is all that the built-in metrics need
NAME.arrays      or its outputs, for the user's functions, which run each time that they are judged
verdict.json     or, where those outputs are too large to keep, the verdict itself. Such a step always runs.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from optimizer.core.tensors import arrays
from optimizer.evaluation import summary
from optimizer.evaluation.evaluation import Evaluation
from optimizer.evaluation.evaluator import CornerOutputs, Evaluator
from optimizer.evaluation.reference import CORNER_INPUTS, CORNER_OUTPUTS, INPUTS, Reference
from optimizer.evaluation.request import EvaluationRequest
from optimizer.evaluation.verdicts import Verdict
from optimizer.runtime import Feed
from optimizer.runtime.preprocess import token_mask

_KEPT_BYTES = 2**25
_DRAWN = 6
_VERDICT = "verdict.json"

Feeds = Callable[[], Iterable[Feed]]


@dataclass(frozen=True)
class Recording:
    folder: Path
    reference: Reference
    request: EvaluationRequest
    # From each engine's evaluation, by name, to the verdict.
    judge: Callable[[Mapping[str, Evaluation]], Verdict]

    def _evaluator(self, feeds: Feeds) -> Evaluator:
        described = self.reference.description
        return Evaluator(
            lambda: self.reference.batches(feeds() if self.request.inputs else None),
            self.request,
            sequences=described.sequences,
            synthetic=described.random,
        )

    def _corners(self, outputs: Iterable[Feed]) -> Iterator[CornerOutputs]:
        reference = self.reference
        extras = map(token_mask, reference.read(CORNER_INPUTS))
        return map(CornerOutputs, reference.description.corners, reference.read(CORNER_OUTPUTS), outputs, extras)

    def record(self, engines: Mapping[str, Callable[[Feed], Feed]], feeds: Feeds, *, corners: bool) -> bool:
        """Run `engines` on `feeds`. Returns whether what is stored holds for as long as the step's key does."""

        def at_corners(run: Callable[[Feed], Feed]) -> Iterable[Feed]:
            return map(run, self.reference.read(CORNER_INPUTS)) if corners else ()

        size = self.reference.output_bytes + (self.reference.description.input_bytes if self.request.inputs else 0)
        if self.request.functions and size <= _KEPT_BYTES:
            for name, run in engines.items():
                arrays.write_all(self.folder / f"{name}.arrays", map(run, feeds()))
                arrays.write_all(self.folder / f"{name}.corners", at_corners(run))
            arrays.write_all(self.folder / INPUTS, feeds() if self.request.inputs else ())
            return True
        evaluator = self._evaluator(feeds)
        found = {n: evaluator.evaluate(map(run, feeds()), self._corners(at_corners(run))) for n, run in engines.items()}
        if self.request.functions:
            (self.folder / _VERDICT).write_text(json.dumps(self.judge(found).to_json()), encoding="utf-8")
            return False
        for name, evaluation in found.items():
            (self.folder / f"{name}.evaluation").write_text(evaluation.model_dump_json(), encoding="utf-8")
        return True

    def _stored(self) -> dict[str, Evaluation]:
        stored = {p.stem: Evaluation.model_validate_json(p.read_bytes()) for p in self.folder.glob("*.evaluation")}
        return {name: found.for_task(self.request.task) for name, found in stored.items()}

    def most_changed(self) -> list[str]:
        """Return the names of the samples that the report will draw, or none where users' functions judge."""
        changed = (summary.most_changed(evaluation)[:_DRAWN] for evaluation in self._stored().values())
        return sorted({sample["name"] for samples in changed for sample in samples if "name" in sample})

    def verdict(self) -> Verdict:
        if (self.folder / _VERDICT).exists():
            return Verdict.from_json(json.loads((self.folder / _VERDICT).read_bytes()))
        if not self.request.functions:
            return self.judge(self._stored())
        evaluator, found = self._evaluator(lambda: arrays.read(self.folder / INPUTS)), {}
        for path in self.folder.glob("*.corners"):
            outputs = arrays.read(path.with_suffix(".arrays"))
            found[path.stem] = evaluator.evaluate(outputs, self._corners(arrays.read(path)))
        return self.judge(found)
