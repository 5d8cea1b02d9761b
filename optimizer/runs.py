"""One whole run: check, schedule, judge, publish."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from optimizer.pipeline.caching.cache import Cache, Location
from optimizer.pipeline.caching.store import StepStore
from optimizer.pipeline.execution.executor import Executor, LocalExecutor
from optimizer.pipeline.plan import RunPlan
from optimizer.pipeline.planning import preflight
from optimizer.pipeline.planning.steps import Step
from optimizer.pipeline.scheduler import Listener, Scheduler
from optimizer.recipe.parse import Recipe, read_recipes
from optimizer.release import folders, oci, private_report, publish, signing
from optimizer.release.assembly import assemble
from optimizer.release.manifest import Manifest
from optimizer.release.reading import locate_release, open_decrypted, read_manifest
from optimizer.runtime import InputError, OptimizeError, digests, suggest
from optimizer.runtime.cpu import cores
from optimizer.runtime.encryption import Key
from optimizer.runtime.errors import combine_errors
from optimizer.runtime.manifest import code_digests


def run(recipe: str | PathLike[str], out: Location = None, **options: Any) -> dict[str, Any]:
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
    encrypt: str | PathLike[str] | None = None,
    unprotected: bool = False,
    trust_code: bool = False,
    ray: str | None = None,
    listener: Listener | None = None,
) -> list[dict[str, Any]]:
    """Run recipes as one DAG. Each is published by itself; of several, in a folder of its name under `out`."""
    parsed = read_recipes(list(map(Path, recipes)), variables or {}, [target] if isinstance(target, str) else target)
    several = len(parsed) > 1
    destinations = [folders.open_folder(output_folder(recipe.name, out, several)) for recipe in parsed]
    for destination in destinations:
        publish.check_destination(destination, signs=bool(sign), encrypts=bool(encrypt), unprotected=unprotected)
    signer = signing.Signer(Path(sign)) if sign else None
    cache = Cache(cache_dir)
    key = Key(encrypt) if encrypt else None
    with ExitStack() as stack:
        for recipe in parsed:
            stack.enter_context(recipe.document.secrets.hidden_in_errors())
        scratch = stack.enter_context(cache.scratch())
        if baseline is not None:
            for index, recipe in enumerate(parsed):
                opened = _open_baseline(output_folder(recipe.name, baseline, several), encrypt)
                parsed[index] = replace(recipe, baseline=(folder := stack.enter_context(opened)))
                _check_baseline(recipe, read_manifest(folder), trust_code=trust_code)
        with closing(_make_executor(jobs, ray)) as executor:
            plans = [
                RunPlan(executor.place(r), StepStore(r, cache), scratch / f"recipe{n}", rerun)
                for n, r in enumerate(parsed)
            ]
            known = {name for plan in plans for step in plan.steps.values() for name in step.aliases}
            if unknown := [name for name in rerun if name not in known]:
                raise InputError(f"--rerun: there is no step `{unknown[0]}`. {suggest(unknown[0], known)}")
            if key:
                _require_encryptable(plans)
            _execute(plans, executor, listener)
        releases = [assemble(plan, key, scratch, signed=signer is not None) for plan in plans]
        paired = zip(releases, destinations, strict=True)
        outcomes = [_publish(release, folder, signer, unprotected=unprotected) for release, folder in paired]
    manifests = [release.manifest.to_json() for release in releases]
    if errors := list(filter(None, outcomes)):
        error = combine_errors(errors)
        error.manifests = manifests
        error.manifest = next(manifest for manifest in manifests if manifest["status"] == "failed")
        raise error
    return manifests


def output_folder(name: str, out: Location, several: bool) -> str:
    """Return where the recipe of this name is published, given `--out` and whether it is one of several."""
    if out is None:
        return f"out/{name}"
    return f"{str(out).rstrip('/')}/{name}" if several else str(out)


def _open_baseline(location: str, key: Location) -> AbstractContextManager[Path]:
    """Open the release in production. An encrypted one is opened with the key that the new release gets."""
    root = locate_release(location)
    manifest = read_manifest(root)
    if manifest.encryption and not key:
        raise InputError(
            "the baseline is encrypted. Name its key's file with `--encrypt`, which the new release gets too."
        )
    return open_decrypted(root, manifest, key if manifest.encryption else None)


def _check_baseline(recipe: Recipe, baseline: Manifest, *, trust_code: bool) -> None:
    if baseline.stages and not recipe.stages:
        raise InputError("the baseline has `stages`, and this recipe has one model, so the two do not compare.")
    tasks = [recipe.task, *(stage.recipe.task for stage in recipe.stages)]
    own = {digests.of_file(code.path) for task in tasks if (code := getattr(task, "function", None))}
    if not trust_code and any(code_digests(engine.files) - own for engine in baseline.engines):
        raise InputError(
            "the baseline has a `decode` function that is not this recipe's, and the comparison would run it. "
            "Check the baseline with `optimize verify --key`, and pass --trust-code."
        )


def _require_encryptable(plans: Sequence[RunPlan]) -> None:
    for step in (step for plan in plans for step in plan.steps.values()):
        traits = step.definition.traits
        if "package" in step.definition.gives and not (traits and traits(step.options).package_format == oci.FORMAT):
            raise InputError(
                f"--encrypt: a server cannot decrypt, so `{step.id}` would hold the engine in clear. "
                "Remove that entry, or give it `format: oci`."
            )
        if step.target and not step.target.definition.reads_onnx:
            raise InputError(f"--encrypt: PyTorch unpacks {step.target.backend} engines to disk. Use another target.")


def _make_executor(jobs: int | None, ray: str | None) -> Executor:
    local = LocalExecutor(jobs or min(cores(), 4))
    if ray is None:
        return local
    from optimizer.pipeline.execution.cluster import RayExecutor

    return RayExecutor(ray, local)


def _execute(plans: Sequence[RunPlan], executor: Executor, listener: Listener | None) -> None:
    """Run the plans. One that this host cannot run is told of its recipe's problems too, so that all come at once."""
    for plan in plans:
        if lacking := preflight.setup_problems(plan.steps):
            plan.problems += lacking
            try:
                plan.problems += plan.input_problems(exported=False)
            except OptimizeError as error:
                plan.problems.append(error)
    Scheduler(executor, listener).run(plans)


@contextmanager
def partial_run(
    recipe: Recipe,
    steps: dict[str, Step],
    wanted: Collection[str],
    *,
    cache_dir: Location,
    jobs: int | None = None,
    listener: Listener | None,
) -> Iterator[RunPlan]:
    """Yield a plan in which only the `wanted` steps, and those that they wait for, have run. Nothing is published."""
    needed = list(wanted)
    for name in needed:
        needed += [need for need in steps[name].waits_for if need not in needed]
    cache = Cache(cache_dir)
    with recipe.document.secrets.hidden_in_errors(), cache.scratch() as scratch:
        chosen = {name: step for name, step in steps.items() if name in needed}
        plan = RunPlan(chosen, StepStore(recipe, cache), scratch)
        with closing(_make_executor(jobs, None)) as executor:
            _execute([plan], executor, listener)
        if errors := plan.problems + [result.error for result in plan.results.values() if result.error]:
            raise combine_errors(errors)
        plan.steps = steps
        yield plan


def _publish(
    release: publish.Release, folder: folders.Folder, signer: signing.Signer | None, *, unprotected: bool
) -> OptimizeError | None:
    """Publish a release, or record its failure beside `folder`. Returns what went wrong, in the run or here."""
    name = release.manifest.recipe.name
    of_failure = private_report.report_path(str(folder) + publish.FAILED, name + publish.FAILED)
    try:
        if release.error is None:
            publish.publish(release, folder, signer, unprotected=unprotected)
            private_report.replace_report(private_report.report_path(str(folder), name), release.private)
            private_report.replace_report(of_failure, None)
            return None
        failed = publish.record_failure(release, folder)
        private_report.replace_report(of_failure, release.private)
        message = str(release.error)
        if release.logs:
            message += f"\n  Logs are in {failed}/logs."
        if release.private and of_failure.exists():
            message += f"\n  {of_failure} shows the samples that changed most."
        return type(release.error)(message)
    except OptimizeError as unwritten:
        release.manifest.status = "failed"
        release.manifest.errors.append(str(unwritten))
        return combine_errors(filter(None, [release.error, unwritten]))
