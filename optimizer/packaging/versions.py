"""The runtimes that servers ship, and whether one can load an engine."""

from optimizer.backends.engine import BuiltEngine

TRITON, DEEPSTREAM = "Triton", "DeepStream"
_ADVICE = "Build it in the server's container"
# From NVIDIA's release notes, oldest first. Triton's releases are those of its container.
SHIPPED = {
    TRITON: {
        "24.03": {"tensorrt": "8.6.3", "onnxruntime": "1.17"},
        "24.08": {"tensorrt": "10.3"},
        "24.12": {"tensorrt": "10.7"},
        "25.02": {"tensorrt": "10.8", "onnxruntime": "1.20", "openvino": "2025.0"},
        "25.06": {"tensorrt": "10.11"},
        "26.01": {"tensorrt": "10.14"},
    },
    DEEPSTREAM: {
        "7.0": {"tensorrt": "8.6.1"},
        "7.1": {"tensorrt": "10.3"},
        "8.0": {"tensorrt": "10.9"},
        "9.0": {"tensorrt": "10.14"},
        "9.2": {"tensorrt": "10.16"},
    },
}


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdecimal()]


def _can_load(engine: BuiltEngine, shipped: str) -> bool:
    """Whether that version loads it. A plan needs the TensorRT that built it; other runtimes read earlier files."""
    runtime, _, version = engine.description.runtime.lower().partition(" ")
    there = _parse_version(shipped)
    built = _parse_version(version)[: len(there)]
    if runtime != "tensorrt":
        return there >= built
    if engine.description.settings.get("version_compatible"):
        return there[0] == built[0] and there >= built
    return there == built


def _shipped_version(engine: BuiltEngine, server: str, release: str) -> str | None:
    return SHIPPED[server].get(release, {}).get(engine.description.runtime.lower().partition(" ")[0])


def latest_compatible(engine: BuiltEngine, server: str) -> str | None:
    """Return the latest release that may load the engine. An unlisted version may, unless it must be exact."""
    for release in reversed(SHIPPED[server]):
        if (shipped := _shipped_version(engine, server, release)) is None or _can_load(engine, shipped):
            return release
    return None


def compatibility_warning(engine: BuiltEngine, server: str, release: str | None) -> str | None:
    needed = engine.description.runtime
    runtime = needed.partition(" ")[0]
    if release is None:
        if latest_compatible(engine, server):
            return None
        listed = ", ".join(f"{name} has {_shipped_version(engine, server, name)}" for name in SHIPPED[server])
        return f"the engine needs {needed}, which no known release of {server} has ({listed}). {_ADVICE}"
    if (shipped := _shipped_version(engine, server, release)) is None:
        return f"it is not known which {runtime} {server} {release} has. Check that it is {needed}"
    if _can_load(engine, shipped):
        return None
    verb = "cannot" if runtime.lower() == "tensorrt" else "may not"
    return f"{server} {release} has {runtime} {shipped}, and {verb} load an engine of {needed}. {_ADVICE}"
