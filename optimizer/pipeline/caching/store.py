"""Finds and saves the results of one recipe's steps in the cache."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from optimizer.api import Artifact
from optimizer.core.options import paths_in, usercode
from optimizer.evaluation.verdicts import Verdict
from optimizer.pipeline.caching.cache import Cache
from optimizer.pipeline.caching.keys import Keys
from optimizer.pipeline.caching.sources import Source
from optimizer.pipeline.caching.watch import Watch
from optimizer.pipeline.execution.executor import Outcome
from optimizer.pipeline.planning.steps import Result, Step
from optimizer.recipe.parse import Recipe
from optimizer.runtime import digests
from optimizer.runtime.errors import GateError, StepError


def _unless_missed(result: Result, step: Step, missed: str | None) -> Result:
    return replace(result, status="failed", error=GateError(f"{step.id} failed: {missed}")) if missed else result


class Store:
    def __init__(self, recipe: Recipe, cache: Cache) -> None:
        self.recipe, self.cache, self.keys = recipe, cache, Keys(recipe, cache.folder)

    def _known(self, step: Step, inputs: Mapping[str, Artifact]) -> dict[str, Any]:
        return self.keys.fingerprint(step, {name: artifact.digest for name, artifact in inputs.items()})

    def identity(self, step: Step, inputs: Mapping[str, Artifact]) -> str:
        """Equal for steps, of any recipe, that may do the same work."""
        return digests.of_value(self._known(step, inputs))

    def _discovery_key(self, step: Step, inputs: Mapping[str, Artifact]) -> str:
        return self.keys.discovery_key(step, self._known(step, inputs))

    def _transient_key(self, step: Step, inputs: Mapping[str, Artifact]) -> str:
        """Users' code reads what lies around it, so the same code in another folder does other work."""
        return digests.of_value([self._discovery_key(step, inputs), str(self.recipe.folder)])

    def _reads(self, step: Step, inputs: Mapping[str, Artifact]) -> list[str]:
        """The files that the step discovered when it last ran."""
        return self.cache.read("reads", self._discovery_key(step, inputs)) or []

    def fingerprint(self, step: Step, inputs: Mapping[str, Artifact]) -> dict[str, Any]:
        return self._known(step, inputs) | {"discovered": self.keys.discovered(self._reads(step, inputs))}

    def watch(self, step: Step, inputs: Mapping[str, Artifact], discovered: Iterable[Path] = ()) -> Watch:
        """On the files that the step's `run` reads. `discovered` are those that an attempt in this run named."""
        expected = [*self.keys.located(self._reads(step, inputs)), *discovered]
        return Watch(self.keys.sources, self.keys.sources_of(step), expected)

    def watch_judge(self, step: Step) -> Watch:
        return Watch(self.keys.sources, [Source(path) for path in paths_in(step.options)])

    def find(self, step: Step, inputs: Mapping[str, Artifact]) -> Result | None:
        if twin := self.cache.transient.get(self._transient_key(step, inputs)):
            return replace(twin, status="cached" if twin.done else twin.status, seconds=0.0)
        fingerprint = self.fingerprint(step, inputs)
        key = digests.of_value(fingerprint)
        if (found := self.cache.lookup(key)) is None:
            return None
        record, outputs = found
        result = Result("cached", key, 0.0, fingerprint, outputs, record["notes"], record["warnings"])
        return _unless_missed(result, step, record.get("missed"))

    def save(self, step: Step, inputs: Mapping[str, Artifact], outcome: Outcome) -> Result:
        context, redact = outcome.context, self.recipe.document.redact
        outputs: dict[str, Artifact] = {}
        for kind in sorted(() if context.missed else step.definition.gives, key=context.unchanged.__contains__):
            if kind in context.unchanged:
                outputs[kind] = {**inputs, **outputs}[context.unchanged[kind]]
            elif (context.workspace / kind).is_dir():
                outputs[kind] = self.cache.adopt(context.workspace / kind)
            else:
                raise StepError(f"the pass `{step.name}` says that it gives `{kind}`, and wrote none.")
        reads = self.keys.relative(context.discovered)
        fingerprint = self._known(step, inputs) | {"discovered": self.keys.discovered(reads)}
        key, notes, warnings = digests.of_value(fingerprint), redact(context.notes), redact(context.warnings)
        result = Result("ran", key, outcome.seconds, fingerprint, outputs, notes, warnings, reusable=context.reusable)
        result = _unless_missed(result, step, missed := redact(context.missed))
        if not context.reusable:
            self.cache.transient[self._transient_key(step, inputs)] = replace(result)
            return result
        if reads != self._reads(step, inputs):
            self.cache.write("reads", self._discovery_key(step, inputs), reads)
        record = {
            "fingerprint": self.shown(fingerprint),
            "outputs": {kind: found.digest for kind, found in outputs.items()},
            "notes": notes,
            "warnings": warnings,
            "seconds": outcome.seconds,
            "missed": missed,
        }
        self.cache.write("records", key, record)
        return result

    def _verdict_key(self, step: Step, result: Result, artifacts: Mapping[str, Artifact]) -> str:
        judged = {kind: artifact.digest for kind, artifact in artifacts.items()}
        return digests.of_value([result.key, self.keys.thresholds(step), judged])

    def find_verdict(self, step: Step, result: Result, artifacts: Mapping[str, Artifact]) -> Verdict | None:
        """What the gate made of these measurements under these thresholds. It is kept since outputs can be large."""
        stored = self.cache.read("verdicts", self._verdict_key(step, result, artifacts))
        return Verdict.from_json(stored) if stored else None

    def save_verdict(self, step: Step, result: Result, artifacts: Mapping[str, Artifact]) -> None:
        """Unless it depends on more than its key, or repeats a secret. Then it is judged again each time."""
        assert result.verdict is not None
        record = result.verdict.to_json()
        if (
            result.reusable
            and not usercode.uncached(step.options)
            and not self.recipe.document.secrets.found_in(record)
        ):
            self.cache.write("verdicts", self._verdict_key(step, result, artifacts), record)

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
        shown = self.shown(result.fingerprint) | {"reusable": result.reusable}
        if self.last(step) != shown:
            self.cache.write("last", self._history(step), shown)

    def last(self, step: Step) -> dict[str, Any] | None:
        """The step's fingerprint when it last finished in a recipe of this name, and whether that was `reusable`."""
        found: dict[str, Any] | None = self.cache.read("last", self._history(step))
        return found
