"""Writes a Triton model repository: a model for each graph of an engine, and one in front that takes raw items.

That one runs the code that `predict` does, so the repository carries a copy of `optimizer.runtime`.
"""

import json
import shutil
import zipfile
from pathlib import Path

from optimizer.backends import builder_of
from optimizer.backends.engine import BuiltEngine
from optimizer.core.system import tools
from optimizer.packaging import triton
from optimizer.packaging.requirements import REQUIREMENTS, processor_requirements, requirements_text
from optimizer.packaging.triton import TritonOptions
from optimizer.runtime import digests, plugins
from optimizer.runtime.files import META
from optimizer.runtime.packages import DISTRIBUTION
from optimizer.runtime.processor import Processor
from optimizer.runtime.triton_layout import SERVED, TASK_FOLDER, Served, ServedGraph

_ARCHIVE = "optimizer.zip"
_MODEL_PY = f"""\
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("{_ARCHIVE}")))
from optimizer.runtime.triton_model import TritonPythonModel
"""


def _write_runtime_zip(path: Path) -> None:
    """Write a zip of the runtime, with the metadata through which tasks are found. Equal code gives equal bytes."""
    root, info = Path(__file__).parents[2], "recipe_optimizer.dist-info"
    sources = (file for file in digests.files_in(root / "optimizer" / "runtime") if file.suffix == ".py")
    files = {"optimizer/__init__.py": b""} | {file.relative_to(root).as_posix(): file.read_bytes() for file in sources}
    own = (p for p in plugins.entry_points(plugins.TASKS) if p.dist and p.dist.name == DISTRIBUTION)
    points = [f"[{plugins.TASKS}]", *(f"{point.name} = {point.value}" for point in own)]
    files[f"{info}/entry_points.txt"] = "\n".join(points).encode()
    files[f"{info}/METADATA"] = f"Name: {DISTRIBUTION}\nVersion: {tools.version(DISTRIBUTION)}\n".encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def _write_raw_model(folder: Path, served: Served, task: Path, options: TritonOptions) -> None:
    version = folder / "1"
    shutil.copytree(task, version / TASK_FOLDER, ignore=shutil.ignore_patterns(META), copy_function=shutil.copyfile)
    _write_runtime_zip(version / _ARCHIVE)
    texts = {
        folder / "config.pbtxt": triton.configure_raw(folder.name, options),
        folder / REQUIREMENTS: requirements_text(
            processor_requirements(Processor.load(task).to_json(), generates=bool(served.engine.get("generation")))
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
    for graph in engine.stages:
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
        served = Served(engine=engine.description.to_json(), graphs=graphs)
        _write_raw_model(folder / f"{name}-raw", served, task, options)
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
