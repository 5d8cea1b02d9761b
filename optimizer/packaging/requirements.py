"""The `requirements.txt` of a release, and of Triton's model for raw items: what the runtime needs besides itself."""

import json
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from optimizer import server
from optimizer.backends.description import EngineDescription
from optimizer.core.options import usercode
from optimizer.core.system import tools
from optimizer.runtime import plugins
from optimizer.runtime.engines import Backend
from optimizer.runtime.job import JobSettings
from optimizer.runtime.preprocess import chat, decoders
from optimizer.runtime.processor import TASK_FILE, preprocessor_class
from optimizer.runtime.tasks import task_named

REQUIREMENTS = "requirements.txt"


def _pin(name: str, version: str | None, extras: str = "") -> str:
    """Return a pinned requirement. A local version, such as `+cpu`, is left out, since no index need have it."""
    return f"{name}{extras}=={version.partition('+')[0]}" if version else f"{name}{extras}"


def _plugin_requirement(group: str, name: str) -> list[str]:
    """Return the package of a third party's task or backend."""
    point = plugins.third_party(group, name)
    return [_pin(point.dist.name, point.dist.version)] if point and point.dist else []


def processor_requirements(folder: Path, *, generates: bool) -> list[str]:
    """Return what the `Processor` in this folder needs. Each is pinned, since another version may differ."""
    processor = json.loads((folder / TASK_FILE).read_bytes())
    names = [*preprocessor_class(processor["preprocessing"]["kind"]).packages, *["tokenizers"] * generates]
    names += [chat.PACKAGE] if processor["preprocessing"].get("chat_template") else []
    if modules := [name for path in folder.glob("*.py") for name in usercode.imports(path) if name != "numpy"]:
        providers = metadata.packages_distributions()
        names += [providers[name][0] for name in modules if name in providers and name != "optimizer"]
    own = (_pin(package.name, package.version()) for package in task_named(processor["name"]).packages)
    return [
        *(_pin(name, tools.version(name)) for name in names),
        *own,
        *_plugin_requirement(plugins.TASKS, processor["name"]),
    ]


def decoder_requirements(job: JobSettings | None) -> list[str]:
    return [_pin(package.name, package.version()) for package in (decoders.PACKAGES[job.decoder] if job else ())]


def engine_requirements(engine: EngineDescription) -> list[str]:
    """Return its library, at the version that built it, and what else its backend needs to run it."""
    backend = plugins.load(plugins.BACKENDS, engine.backend, Backend)
    library, *others = backend.packages
    # A library may call itself by fewer or more numbers than its package does.
    built, here = engine.runtime.partition(" ")[2], library.version()
    version = here if here and (here.startswith(built) or built.startswith(here)) else built
    lines = [_pin(library.name, version, library.extras), *(package.name + package.extras for package in others)]
    return ["numpy", *lines, *["cuda-bindings"] * backend.gpu, *_plugin_requirement(plugins.BACKENDS, engine.backend)]


def server_requirements() -> list[str]:
    return [_pin(name, tools.version(name)) for name in (*server.PACKAGES, "uvloop")]


def requirements_text(lines: Iterable[str]) -> str:
    found = dict.fromkeys(lines)
    # Both would write the same files, and the second runs the first's engines too.
    both = any(line.startswith("onnxruntime-gpu") for line in found)
    return "".join(f"{line}\n" for line in found if not (both and line.startswith("onnxruntime==")))
