"""Writes a Triton model repository: a model for each graph of an engine, and one in front that takes raw items.

That one runs the code that `predict` does, so the repository carries a copy of `optimizer.runtime`.
"""

import json
import shutil
from pathlib import Path

from optimizer.backends import builder_of
from optimizer.backends.engine import BuiltEngine
from optimizer.packaging import triton
from optimizer.packaging.requirements import REQUIREMENTS, processor_requirements, requirements_text
from optimizer.packaging.runtime_archive import ARCHIVE, runtime_archive
from optimizer.packaging.triton import TritonOptions
from optimizer.runtime.files import META
from optimizer.runtime.triton_layout import RAW, SERVED, TASK_FOLDER, Served, ServedGraph, model_names

_MODEL_PY = f"""\
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("{ARCHIVE}")))
from optimizer.runtime.triton_model import TritonPythonModel
"""


def _write_raw_model(folder: Path, served: Served, task: Path, options: TritonOptions) -> None:
    version = folder / "1"
    shutil.copytree(task, version / TASK_FOLDER, ignore=shutil.ignore_patterns(META), copy_function=shutil.copyfile)
    (version / ARCHIVE).write_bytes(runtime_archive())
    texts = {
        folder / "config.pbtxt": triton.configure_raw(folder.name, options),
        folder / REQUIREMENTS: requirements_text(
            processor_requirements(task, generates=bool(served.engine.get("generation")))
        ),
        version / "model.py": _MODEL_PY,
        version / SERVED: json.dumps(served.to_json()),
    }
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8", newline="\n")


def write(folder: Path, engine: BuiltEngine, name: str, task: Path | None, options: TritonOptions) -> list[str]:
    """Write the repository, and return warnings. With `task`, a `Processor`'s folder, add a model for raw items."""
    translate = builder_of(engine.definition).triton
    assert translate is not None
    warnings, graphs = [], []
    for model, graph in zip(model_names(engine, name), engine.stages, strict=True):
        config, found = triton.configure(graph, model, options)
        warnings += found
        (folder / model / "1").mkdir(parents=True)
        (folder / model / "config.pbtxt").write_text(config, encoding="utf-8", newline="\n")
        for path in (path for path in graph.files if path.parent == graph.folder):
            shutil.copyfile(path, folder / model / "1" / path.name)
        limit = triton.batch_limit(graph, options)
        graphs.append(ServedGraph(model=model, max_batch_size=limit, types=dict(translate(graph).types)))
    if task:
        served = Served(engine=engine.description.to_json(), graphs=graphs)
        _write_raw_model(folder / (name + RAW), served, task, options)
    return list(dict.fromkeys(warnings))


def dockerfile(models: Path, release: str | None, runtime: str) -> str:
    """Return a Dockerfile for the folder that holds `models`. With no `release`, its user must name an image."""
    image = f"=nvcr.io/nvidia/tritonserver:{release}-py3" if release else ""
    lines = [f"# The engine was validated with {runtime}.", f"ARG IMAGE{image}", "FROM ${IMAGE}"]
    lines.append(f"COPY {models.name} /models")
    for path in models.glob(f"*/{REQUIREMENTS}"):
        install = ["python3", "-m", "pip", "install", "--no-cache-dir", "-r", f"/models/{path.parent.name}/{path.name}"]
        lines.append(f"RUN {json.dumps(install)}")
    return "\n".join([*lines, 'CMD ["tritonserver", "--model-repository=/models"]', ""])
