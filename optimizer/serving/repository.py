"""Writes a Triton model repository: a model for each graph of an engine, and one in front that takes raw items.

That one runs the code that `predict` does, so the repository carries a copy of it.
"""

from __future__ import annotations

import json
import shutil
import zipfile
from pathlib import Path

from optimizer.backends import Engine, backend
from optimizer.backends.description import EngineDescription
from optimizer.metrics.processor import Processor
from optimizer.serving import triton
from optimizer.serving.triton import TritonOptions
from optimizer.storage import digests
from optimizer.storage.records import Record
from optimizer.system import plugins, tools

SERVED, TASK, REQUIREMENTS = "served.json", "task", "requirements.txt"
_ARCHIVE = "optimizer.zip"
_IMPORTS = ("filelock", "psutil", "pydantic>=2.9,<3", "webencodings")
_MODEL = f"""\
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("{_ARCHIVE}")))
from optimizer.release.triton_model import TritonPythonModel
"""


class ServedGraph(Record):
    model: str
    # 0 if Triton does not batch it.
    max_batch_size: int
    # The model's types that the engine holds as others.
    types: dict[str, str]


class Served(Record):
    """What the model for raw items knows of the engine that it calls."""

    engine: EngineDescription
    # In the order of `Engine.graphs`.
    graphs: list[ServedGraph]


def _write_code(path: Path) -> None:
    """With the metadata through which tasks are found. Equal code gives equal bytes."""
    root, info = Path(__file__).parents[2], "recipe_optimizer.dist-info"
    sources = (file for name in ("optimizer", "calibration") for file in digests.files_in(root / name))
    files = {file.relative_to(root).as_posix(): file.read_bytes() for file in sources if file.suffix == ".py"}
    own = (p for p in plugins.entry_points(plugins.TASKS) if p.dist and p.dist.name == tools.DISTRIBUTION)
    files[f"{info}/entry_points.txt"] = "\n".join(
        [f"[{plugins.TASKS}]", *(f"{p.name} = {p.value}" for p in own)]
    ).encode()
    files[f"{info}/METADATA"] = f"Name: {tools.DISTRIBUTION}\nVersion: {tools.version(tools.DISTRIBUTION)}\n".encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def _requirements(processor: Processor) -> list[str]:
    """What prepares items is pinned, since another version may resize or tokenise otherwise."""
    points = plugins.entry_points(plugins.TASKS).select(name=processor.task.name)
    others = [point.dist.name for point in points if point.dist and point.dist.name != tools.DISTRIBUTION]
    tokenizers = ["tokenizers"] if processor.preparation.kind == "audio" and tools.version("tokenizers") else []
    pinned = (*processor.preparation.packages, *tokenizers, *others)
    return [*_IMPORTS, *(f"{name}=={tools.version(name)}" for name in pinned)]


def _write_raw(folder: Path, served: Served, task: Path, options: TritonOptions) -> None:
    version = folder / "1"
    shutil.copytree(task, version / TASK, ignore=shutil.ignore_patterns("artifact.json"), copy_function=shutil.copyfile)
    _write_code(version / _ARCHIVE)
    texts = {
        folder / "config.pbtxt": triton.configure_raw(folder.name, options),
        folder / REQUIREMENTS: "\n".join([*_requirements(Processor.restored(task)), ""]),
        version / "model.py": _MODEL,
        version / SERVED: json.dumps(served.to_json()),
    }
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8", newline="\n")


def write(folder: Path, engine: Engine, name: str, task: Path | None, options: TritonOptions) -> list[str]:
    """With a model for raw items if there is a `task`, which is a `Processor`'s folder. Returns warnings."""
    translate = backend(engine.target).triton
    assert translate is not None
    warnings, graphs = [], []
    for graph in engine.graphs:
        model = name if graph.folder == engine.folder else f"{name}-{graph.folder.name}"
        config, found = triton.configure(graph, model, options)
        warnings += found
        (folder / model / "1").mkdir(parents=True)
        (folder / model / "config.pbtxt").write_text(config, encoding="utf-8", newline="\n")
        for path in (path for path in graph.files if path.parent == graph.folder):
            shutil.copyfile(path, folder / model / "1" / path.name)
        limit = triton.batch_limit(graph, options)
        graphs.append(ServedGraph(model=model, max_batch_size=limit, types=dict(translate(graph).types)))
    if task:
        _write_raw(folder / f"{name}-raw", Served(engine=engine.description, graphs=graphs), task, options)
    return list(dict.fromkeys(warnings))


def dockerfile(models: Path, release: str | None, runtime: str) -> str:
    """For the folder that holds the repository `models`. With no `release`, its user must name an image."""
    image = f"=nvcr.io/nvidia/tritonserver:{release}-py3" if release else ""
    lines = [f"# The engine was validated with {runtime}.", f"ARG IMAGE{image}", "FROM ${IMAGE}"]
    lines.append(f"COPY {models.name} /models")
    for path in models.glob(f"*/{REQUIREMENTS}"):
        install = ["python3", "-m", "pip", "install", "--no-cache-dir", "-r", f"/models/{path.parent.name}/{path.name}"]
        lines.append(f"RUN {json.dumps(install)}")
    return "\n".join([*lines, 'CMD ["tritonserver", "--model-repository=/models"]', ""])
