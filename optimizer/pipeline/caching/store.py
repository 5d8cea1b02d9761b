"""Finds and saves the results of one recipe's steps in the cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from optimizer.api import Artifact
from optimizer.errors import StepError
from optimizer.metrics.verdicts import Verdict
from optimizer.options import usercode
from optimizer.pipeline.caching.cache import Cache
from optimizer.pipeline.caching.keys import Keys, plain
from optimizer.pipeline.execution.executor import Outcome
from optimizer.pipeline.planning.steps import Result, Step
from optimizer.recipe.parse import Recipe
from optimizer.storage import digests


class Store:
    def __init__(self, recipe: Recipe, cache: Cache) -> None:
        self.recipe, self.cache, self.keys = recipe, cache, Keys(recipe)

    def fingerprint(self, step: Step, inputs: Mapping[str, Artifact], reads: list[str] | None = None) -> dict[str, Any]:
        """With the files that the step reads of its own accord: `reads`, or those that it read last time."""
        known = self.keys.fingerprint(step, {name: artifact.digest for name, artifact in inputs.items()})
        name = self.keys.discovery_key(step, known)
        if reads is None:
            reads = self.cache.read("reads", name) or []
        elif reads:
            self.cache.write("reads", name, reads)
        return known | {"discovered": self.keys.discovered(reads)}

    def find(self, step: Step, inputs: Mapping[str, Artifact]) -> Result | None:
        fingerprint = self.fingerprint(step, inputs)
        key = digests.of_value(fingerprint)
        if (found := self.cache.lookup(key)) is None:
            return None
        record, outputs = found
        return Result("cached", key, 0.0, fingerprint, outputs, record["notes"], record["warnings"])

    def save(self, step: Step, inputs: Mapping[str, Artifact], outcome: Outcome) -> Result:
        context, redact = outcome.context, self.recipe.document.redact
        outputs: dict[str, Artifact] = {}
        for kind in sorted(step.definition.gives, key=context.unchanged.__contains__):
            if kind in context.unchanged:
                outputs[kind] = {**inputs, **outputs}[context.unchanged[kind]]
            elif (context.workspace / kind).is_dir():
                outputs[kind] = self.cache.adopt(context.workspace / kind)
            else:
                raise StepError(f"the pass `{step.name}` says that it gives `{kind}`, and wrote none.")
        fingerprint = self.fingerprint(step, inputs, self.keys.relative(context.discovered))
        key, notes, warnings = digests.of_value(fingerprint), redact(context.notes), redact(context.warnings)
        record = {
            "fingerprint": self.shown(fingerprint),
            "outputs": {kind: found.digest for kind, found in outputs.items()},
        }
        if context.reusable:
            self.cache.write(
                "records", key, record | {"notes": notes, "warnings": warnings, "seconds": outcome.seconds}
            )
        return Result("ran", key, outcome.seconds, fingerprint, outputs, notes, warnings)

    def judge(self, step: Step, key: str | None, artifacts: Mapping[str, Artifact]) -> Verdict:
        """A gate's verdict on its measurements. It is kept too, under its thresholds, since outputs can be large."""
        assert step.definition.judge is not None
        if usercode.named_in(step.options):
            return step.definition.judge(step.options, artifacts)
        thresholds = plain(step.options.model_dump(), self.keys.content)
        name = digests.of_value([key, thresholds, {kind: artifact.digest for kind, artifact in artifacts.items()}])
        if stored := self.cache.read("verdicts", name):
            return Verdict.from_json(stored)
        verdict = step.definition.judge(step.options, artifacts)
        record = verdict.to_json()
        # One that repeats a secret is judged again each time.
        if not self.recipe.document.secrets.found_in(record):
            self.cache.write("verdicts", name, record)
        return verdict

    def shown(self, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
        """A fingerprint that may be written down."""
        return {
            **fingerprint,
            **{part: self.recipe.document.secrets.redact_options(fingerprint[part]) for part in ("options", "facts")},
        }

    def _history(self, step: Step) -> str:
        return digests.of_value([self.recipe.name, step.id])

    def remember(self, step: Step, result: Result) -> None:
        assert result.key is not None
        self.cache.touch(result.key)
        if self.last(step) != (shown := self.shown(result.fingerprint)):
            self.cache.write("last", self._history(step), shown)

    def last(self, step: Step) -> dict[str, Any] | None:
        """The step's fingerprint when it last finished in a recipe of this name."""
        found: dict[str, Any] | None = self.cache.read("last", self._history(step))
        return found
