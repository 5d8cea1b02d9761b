"""`optimize run`"""

import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from optimizer.cli.steps import progress
from optimizer.cli.terminal import print_json, table
from optimizer.core.storage import remote
from optimizer.core.storage.atomic import write_text
from optimizer.release import private_report
from optimizer.release.manifest import Manifest
from optimizer.release.report import summary
from optimizer.runs import output_folder, run_all
from optimizer.runtime import OptimizeError, SetupError
from optimizer.runtime.errors import combine_errors


def show(manifests: Sequence[Manifest], *, as_json: bool) -> None:
    """Print remarks on standard error, and the table or the JSON on standard output."""
    several = len(manifests) > 1
    for manifest in manifests:
        prefix = f"{manifest.recipe.name}: " if several else ""
        for line in summary.remarks(manifest):
            print(prefix + line, file=sys.stderr)
        if not as_json and (rows := summary.rows(manifest)):
            heading = f"{prefix}\n" if several else ""
            print(f"\n{heading}{table(summary.COLUMNS, rows)}\n", flush=True)
    if as_json and manifests:
        values = [manifest.to_json() for manifest in manifests]
        print_json(values if several else values[0])


def _write_ci_files(arguments: Namespace, manifests: Sequence[Manifest], error: OptimizeError | None) -> None:
    if arguments.junit or arguments.summary:
        from optimizer.release.report import ci

        for path, render in ((arguments.junit, ci.junit), (arguments.summary, ci.markdown)):
            try:
                if path:
                    write_text(path, render(manifests, str(error)))
            except OSError as raised:
                raise SetupError(f"{path} cannot be written ({raised.strerror}).") from raised


def _print_locations(manifest: Manifest, folder: str) -> None:
    print(f"{manifest.status}: {folder}")
    for package in manifest.packages:
        print(f"{package.format} package of {package.engine}: {folder}/{package.path}")
    if (samples := private_report.report_path(folder, manifest.recipe.name)).exists():
        print(f"report with your samples, which the release does not hold: {samples}", file=sys.stderr)
    if manifest.status == "unvalidated":
        print(f"On the host with the GPU, run: optimize verify {folder} --run --out DIR")


def main(arguments: Namespace) -> None:
    tracker = None
    errors = []
    results: Sequence[dict[str, Any]]
    try:
        if arguments.mlflow:
            from optimizer.release.tracking import MlflowTracker

            tracker = MlflowTracker(arguments.mlflow)
        names = ("cache_dir", "target", "jobs", "rerun", "baseline", "sign", "encrypt", "unprotected", "ray")
        options = {name: getattr(arguments, name) for name in names}
        options |= {"variables": dict(arguments.set), "trust_code": arguments.trust_code}
        # Ray reports a lost worker on standard output, which is for results.
        with redirect_stdout(sys.stderr), progress() as listener:
            results = run_all(arguments.recipes, arguments.out, listener=listener, **options)
    except OptimizeError as error:
        results = error.manifests
        errors.append(error)
    manifests = [Manifest.model_validate(result) for result in results]
    show(manifests, as_json=arguments.json)
    for manifest in manifests:
        if not arguments.json and manifest.status != "failed":
            folder = output_folder(manifest.recipe.name, arguments.out, len(manifests) > 1)
            _print_locations(manifest, remote.without_credentials(folder))
    try:
        _write_ci_files(arguments, manifests, next(iter(errors), None))
        if tracker:
            for manifest in manifests:
                tracker.log(manifest)
    except OptimizeError as error:
        errors.append(error)
    if errors:
        raise combine_errors(errors)
