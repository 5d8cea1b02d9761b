"""One whole run: check, schedule, judge, publish."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from optimizer.errors import InputError, OptimizeError, combined, suggest
from optimizer.pipeline.caching.cache import Cache, Location
from optimizer.pipeline.caching.store import Store
from optimizer.pipeline.execution.executor import Executor, LocalExecutor
from optimizer.pipeline.plan import Plan
from optimizer.pipeline.planning import preflight
from optimizer.pipeline.planning.steps import Step
from optimizer.pipeline.scheduler import Listener, Scheduler
from optimizer.recipe.parse import Recipe, read_recipes
from optimizer.release import folders, publish, signing
from optimizer.release.contents import Release
from optimizer.release.manifest import assemble
from optimizer.storage import remote
from optimizer.system import host

Manifest = dict[str, Any]


def run(recipe: str | PathLike[str], out: Location = None, **options: Any) -> Manifest:
    """Run a recipe and return its manifest, or raise an `OptimizeError` that carries it. `options` are `run_all`'s."""
    return run_all([recipe], out, **options)[0]


def run_all(
    recipes: Sequence[str | PathLike[str]],
    out: Location = None,
    *,
    cache_dir: Location = None,
    variables: Mapping[str, Any] | None = None,
    target: str | Sequence[str] = (),
    jobs: int | None = None,
    rerun: Collection[str] = (),
    baseline: Location = None,
    sign: str | PathLike[str] | None = None,
    ray: str | None = None,
    listener: Listener | None = None,
) -> list[Manifest]:
    """Run recipes as one DAG. Each is published by itself; of several, in a folder of its name under `out`."""
    parsed = read_recipes(list(map(Path, recipes)), variables or {}, [target] if isinstance(target, str) else target)
    several = len(parsed) > 1
    if baseline is not None:
        parsed = [replace(r, baseline=remote.local_path(output_folder(r.name, baseline, several))) for r in parsed]
    destinations = [folders.at(output_folder(recipe.name, out, several)) for recipe in parsed]
    for destination in destinations:
        publish.check_destination(destination)
    signer = signing.read_signer(Path(sign)) if sign else None
    cache = Cache(cache_dir)
    with cache.scratch() as scratch:
        with closing(_executor(jobs, ray)) as executor:
            plans = [
                Plan(executor.place(r), Store(r, cache), scratch / f"recipe{n}", rerun) for n, r in enumerate(parsed)
            ]
            known = {name for plan in plans for step in plan.steps.values() for name in step.aliases}
            for name in set(rerun) - known:
                raise InputError(f"--rerun: there is no step `{name}`. {suggest(name, known)}")
            _settle(plans, executor, listener)
        releases = [assemble(plan) for plan in plans]
        errors = [e for pair in zip(releases, destinations, strict=True) if (e := _conclude(*pair, signer))]
    if errors:
        error = combined(errors)
        error.manifests = [release.manifest for release in releases]
        error.manifest = next(manifest for manifest in error.manifests if manifest["status"] == "failed")
        raise error
    return [release.manifest for release in releases]


def output_folder(name: str, out: Location, several: bool = False) -> str:
    return f"out/{name}" if out is None else f"{str(out).rstrip('/')}/{name}" if several else str(out)


def _executor(jobs: int | None, ray: str | None) -> Executor:
    local = LocalExecutor(jobs or min(host.cores(), 4))
    if ray is None:
        return local
    from optimizer.pipeline.execution.cluster import RayExecutor

    return RayExecutor(ray, local)


def _settle(plans: Sequence[Plan], executor: Executor, listener: Listener | None) -> None:
    for plan in plans:
        if lacking := preflight.setup_problems(plan.steps):
            plan.problems += lacking
            try:
                plan.problems += plan.input_problems(preflight.source_outline(plan.steps))
            except OptimizeError as error:
                plan.problems.append(error)
    Scheduler(executor, listener).run(plans)


@contextmanager
def settled(
    recipe: Recipe,
    steps: dict[str, Step],
    wanted: Collection[str],
    cache_dir: Location,
    jobs: int | None,
    listener: Listener,
) -> Iterator[Plan]:
    """A plan in which only the `wanted` steps, and those that they wait for, have run. Nothing is published."""
    needed = list(wanted)
    for name in needed:
        needed += [need for need in steps[name].waits_for if need not in needed]
    cache = Cache(cache_dir)
    with cache.scratch() as scratch:
        plan = Plan({name: step for name, step in steps.items() if name in needed}, Store(recipe, cache), scratch)
        with closing(_executor(jobs, None)) as executor:
            _settle([plan], executor, listener)
        if errors := plan.problems + [result.error for result in plan.results.values() if result.error]:
            raise combined(errors)
        plan.steps = steps
        yield plan


def _conclude(release: Release, folder: folders.Folder, signer: signing.Signer | None) -> OptimizeError | None:
    try:
        if release.error is None:
            publish.publish(release, folder, signer)
            return None
        failed = publish.record_failure(release, folder)
        return type(release.error)(f"{release.error}" + f"\n  Logs are in {failed}/logs." * bool(release.logs))
    except OptimizeError as unwritten:
        release.manifest |= {"status": "failed", "errors": [*release.manifest["errors"], str(unwritten)]}
        return combined(filter(None, [release.error, unwritten]))
