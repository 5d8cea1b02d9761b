"""Logs a run to MLflow: an experiment for each recipe, with the figures of each engine, the manifest and the report."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from optimizer.core.storage import remote
from optimizer.core.system import tools
from optimizer.release.manifest import Manifest
from optimizer.release.report import page, summary
from optimizer.runtime import SetupError


@contextmanager
def _reporting_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        place = remote.without_credentials(uri)
        raise SetupError(f"--mlflow: {place} cannot be used ({remote.cause(error)}).") from None


class MlflowTracker:
    """Made before the run, so that a store that cannot be used is found out before the work is done."""

    def __init__(self, uri: str) -> None:
        tools.require(["mlflow"], "--mlflow")
        for name, value in {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2"}.items():
            os.environ.setdefault(name, value)
        if uri.startswith("file:") or "://" not in uri:
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        with _reporting_errors(uri):
            from mlflow import MlflowClient

            self._uri = uri
            self._client = MlflowClient(uri)
            self._client.search_experiments(max_results=1)

    def log(self, manifest: Manifest) -> None:
        from mlflow.entities import Metric, Param

        client = self._client
        name = manifest.recipe.name
        now = int(time.time() * 1000)
        parameters: dict[str, str | None] = {"model": manifest.source.model, "recipe_sha256": manifest.recipe.sha256}
        parameters |= {f"data/{data}": entry.sha256 for data, entry in manifest.data.items()}
        parameters |= {f"{engine.id}/sha256": engine.sha256 for engine in manifest.engines}
        figures = {f"{e.id}/{key}": value for e in manifest.engines for key, value in summary.figures(e).items()}
        tags: dict[str, str] = {"optimize.status": manifest.status}
        if commit := manifest.environment.git_commit:
            tags["mlflow.source.git.commit"] = commit
        with _reporting_errors(self._uri):
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
            run = client.create_run(experiment, tags=tags).info.run_id
            client.log_batch(
                run,
                [Metric(_mlflow_key(key), value, now, 0) for key, value in figures.items()],
                [Param(_mlflow_key(key), str(value)) for key, value in parameters.items()],
            )
            client.log_dict(run, manifest.to_json(), "manifest.json")
            client.log_text(run, page.render(manifest), "report.html")
            client.set_terminated(run, "FAILED" if manifest.status == "failed" else "FINISHED")


def _mlflow_key(text: str) -> str:
    return re.sub(r"[^\w ./-]", "_", text.replace("@", "/"))
