"""Finds and saves the results of one recipe's steps in the cache."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from optimizer.api import Artifact
from optimizer.core.options import paths_in, usercode
from optimizer.evaluation.verdicts import Verdict
from optimizer.pipeline.caching.cache import Cache
from optimizer.pipeline.caching.keys import Fingerprinter
from optimizer.pipeline.caching.sources import SourcePath
from optimizer.pipeline.caching.watch import FileWatch
from optimizer.pipeline.execution.executor import Outcome
from optimizer.pipeline.planning.steps import Result, Step
from optimizer.recipe.parse import Recipe
from optimizer.runtime import GateError, StepError, digests


def _fail_if_missed(result: Result, step: Step, missed: str | None) -> Result:
    return replace(result, status="failed", error=GateError(f"{step.id} failed: {missed}")) if missed else result


class StepStore:
    def __init__(self, recipe: Recipe, cache: Cache) -> None:
        self.recipe, self.cache, self.keys = recipe, cache, Fingerprinter(recipe, cache.folder)

    def _static_fingerprint(self, step: Step, inputs: Mapping[str, Artifact]) -> dict[str, Any]:
        """Return the step's fingerprint without the files that it discovers as it runs."""
        return self.keys.fingerprint(step, {name: artifact.digest for name, artifact in inputs.items()})

    def identity(self, step: Step, inputs: Mapping[str, Artifact]) -> str:
        """Return a digest that is equal for steps, of any recipe, that may do the same work."""
        return digests.of_value(self._static_fingerprint(step, inputs))

    def _discovery_key(self, step: Step, inputs: Mapping[str, Artifact]) -> str:
        return self.keys.discovery_key(step, self._static_fingerprint(step, inputs))

    def _transient_key(self, step: Step, inputs: Mapping[str, Artifact]) -> str:
        """Return the key of a result that serves one run. It covers the folder, which users' code may read."""
        return digests.of_value([self._discovery_key(step, inputs), str(self.recipe.folder)])

    def _reads(self, step: Step, inputs: Mapping[str, Artifact]) -> list[str]:
        """Return the files that the step discovered when it last ran."""
        return self.cache.read("reads", self._discovery_key(step, inputs)) or []

    def fingerprint(self, step: Step, inputs: Mapping[str, Artifact]) -> dict[str, Any]:
        return self._static_fingerprint(step, inputs) | {"discovered": self.keys.discovered(self._reads(step, inputs))}

    def watch(self, step: Step, inputs: Mapping[str, Artifact], discovered: Iterable[Path] = ()) -> FileWatch:
        """Start watching the files that the step's `run` reads. `discovered` are those of an earlier attempt."""
        expected = [*self.keys.absolute_paths(self._reads(step, inputs)), *discovered]
        return FileWatch(self.keys.sources, self.keys.sources_of(step), expected)

    def watch_judge(self, step: Step) -> FileWatch:
        return FileWatch(self.keys.sources, [SourcePath(path) for path in paths_in(step.options)])

    def find(self, step: Step, inputs: Mapping[str, Artifact]) -> Result | None:
        if twin := self.cache.transient.get(self._transient_key(step, inputs)):
            return replace(twin, status="cached" if twin.done else twin.status, seconds=0.0)
        fingerprint = self.fingerprint(step, inputs)
        key = digests.of_value(fingerprint)
        if (found := self.cache.lookup(key)) is None:
            return None
        record, outputs = found
        result = Result("cached", key, 0.0, fingerprint, outputs, record["notes"], record["warnings"])
        return _fail_if_missed(result, step, record.get("missed"))

    def save(self, step: Step, inputs: Mapping[str, Artifact], outcome: Outcome) -> Result:
        context, redact = outcome.context, self.recipe.document.secrets.redact
        outputs: dict[str, Artifact] = {}
        for kind in sorted(() if context.missed else step.definition.gives, key=context.unchanged.__contains__):
            if kind in context.unchanged:
                outputs[kind] = {**inputs, **outputs}[context.unchanged[kind]]
            elif (context.workspace / kind).is_dir():
                outputs[kind] = self.cache.adopt(context.workspace / kind)
            else:
                raise StepError(f"the pass `{step.name}` says that it gives `{kind}`, and wrote none.")
        reads = self.keys.relative_names(context.discovered)
        fingerprint = self._static_fingerprint(step, inputs) | {"discovered": self.keys.discovered(reads)}
        key, notes, warnings = digests.of_value(fingerprint), redact(context.notes), redact(context.warnings)
        result = Result("ran", key, outcome.seconds, fingerprint, outputs, notes, warnings, reusable=context.reusable)
        result = _fail_if_missed(result, step, missed := redact(context.missed))
        if not context.reusable:
            self.cache.transient[self._transient_key(step, inputs)] = replace(result)
            return result
        if reads != self._reads(step, inputs):
            self.cache.write("reads", self._discovery_key(step, inputs), reads)
        record = {
            "fingerprint": self.redact_fingerprint(fingerprint),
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
        """Return the cached verdict on these measurements and thresholds. It is kept since outputs can be large."""
        stored = self.cache.read("verdicts", self._verdict_key(step, result, artifacts))
        return Verdict.from_json(stored) if stored else None

    def save_verdict(self, step: Step, result: Result, artifacts: Mapping[str, Artifact]) -> None:
        """Store the verdict, unless it depends on more than its key or holds a secret. Those are judged every time."""
        assert result.verdict is not None
        record = result.verdict.to_json()
        reusable = result.reusable and not usercode.uncached(step.options)
        if reusable and not self.recipe.document.secrets.found_in(record):
            self.cache.write("verdicts", self._verdict_key(step, result, artifacts), record)

    def redact_fingerprint(self, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fingerprint without the recipe's secrets."""
        hide = self.recipe.document.secrets.redact_options
        return {**fingerprint, "options": hide(fingerprint["options"]), "facts": hide(fingerprint["facts"])}

    def _history_key(self, step: Step) -> str:
        return digests.of_value([self.recipe.name, step.id])

    def remember(self, step: Step, result: Result) -> None:
        assert result.key is not None
        self.cache.touch(result.key)
        shown = self.redact_fingerprint(result.fingerprint) | {"reusable": result.reusable}
        if self.last(step) != shown:
            self.cache.write("last", self._history_key(step), shown)

    def last(self, step: Step) -> dict[str, Any] | None:
        """Return the step's fingerprint when it last finished in a recipe of this name, with its `reusable`."""
        found: dict[str, Any] | None = self.cache.read("last", self._history_key(step))
        return found
