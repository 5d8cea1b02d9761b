"""One whole run: check, schedule, judge, publish."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from optimizer import host
from optimizer.errors import InputError, OptimizeError, SetupError, combined, suggest
from optimizer.pipeline import preflight
from optimizer.pipeline.cache import Cache
from optimizer.pipeline.dag import plan_steps
from optimizer.pipeline.executor import LocalExecutor
from optimizer.pipeline.scheduler import Listener, Scheduler
from optimizer.pipeline.store import Store
from optimizer.recipe.parse import read_recipe
from optimizer.release import publish
from optimizer.release.manifest import Release, assemble


def run(
    recipe: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    cache_dir: str | PathLike[str] | None = None,
    variables: Mapping[str, Any] | None = None,
    target: str | Sequence[str] = (),
    jobs: int | None = None,
    rerun: Collection[str] = (),
    listener: Listener | None = None,
) -> dict[str, Any]:
    """Run a recipe and return its manifest, or raise an `OptimizeError` that carries it."""
    parsed = read_recipe(Path(recipe), variables, [target] if isinstance(target, str) else target)
    folder = output_folder(parsed.name, out)
    publish.check_destination(folder)
    steps = plan_steps(parsed)
    known = {name for step in steps.values() for name in (step.id, step.id.partition("@")[0], step.name)}
    for name in set(rerun) - known:
        raise InputError(f"--rerun: there is no step `{name}`. {suggest(name, known)}")
    store = Store(parsed, Cache(None if cache_dir is None else Path(cache_dir)))
    jobs = jobs or min(host.cores(), 4)
    with store.cache.scratch() as scratch:
        with closing(LocalExecutor(jobs)) as executor:
            scheduler = Scheduler(steps, store, executor, scratch, jobs, listener or (lambda *_: None), rerun)
            problems = schedule(scheduler)
        return _conclude(assemble(store, steps, scheduler.results, problems), folder)


def output_folder(name: str, out: str | PathLike[str] | None) -> Path:
    return Path("out", name) if out is None else Path(out)


def schedule(scheduler: Scheduler) -> list[OptimizeError]:
    """Run the steps. Returns what stopped the run as a whole, if anything did."""
    steps = scheduler.steps

    def misfits(model: Mapping[str, Any] | None) -> list[OptimizeError]:
        data = {step.uses.data[role]: found for step in steps.values() for role, found in scheduler.data(step).items()}
        return preflight.input_problems(steps, model, data)

    @cache
    def check_source() -> None:
        if problems := misfits(preflight.source_outline(steps)):
            raise combined(problems)

    @cache
    def check_export() -> None:
        exported = [r.outputs["original"].meta for r in scheduler.results.values() if "original" in r.outputs]
        if problems := misfits(exported[0] if exported else None):
            raise combined(problems)

    try:
        if lacking := preflight.setup_problems(steps):
            return lacking + misfits(preflight.source_outline(steps))
        # Exporting and loading come first, so that all the rest can be checked against what they give.
        roots = {step.id for step in steps.values() if not step.waits_for}
        scheduler.run(roots, check_source)
        scheduler.run(steps.keys() - roots, check_export)
    except OptimizeError as error:
        return [error]
    except OSError as error:
        return [
            SetupError(f"{error.filename or 'the cache'}: {error.strerror}. Make room, or pass another `--cache-dir`.")
        ]
    return []


def _conclude(release: Release, folder: Path) -> dict[str, Any]:
    if release.error is None:
        publish.publish(release, folder)
        return release.manifest
    error = release.error
    try:
        failed = publish.record_failure(release, folder)
        if release.logs:
            error = type(error)(f"{error}\n  Logs are in {failed / 'logs'}.")
    except OptimizeError as unwritten:
        error = combined([error, unwritten])
    error.manifest = release.manifest
    raise error
