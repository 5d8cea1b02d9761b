"""The runtimes that servers ship, and whether one can load an engine."""

from optimizer.backends.engine import BuiltEngine

TRITON, DEEPSTREAM = "Triton", "DeepStream"
_ADVICE = "Build it in the server's container"
_RUNTIMES = ("tensorrt", "onnxruntime", "openvino")
# Each release's `_RUNTIMES` on x86, oldest first. None is unknown, and so is the rest of a version that stops short.
# Triton's are those of its `-py3` container. The TensorRT in its `compatibility.md` is that of another image.
SHIPPED: dict[str, dict[str, tuple[str | None, ...]]] = {
    TRITON: {
        "24.02": ("8.6.3", None, None),
        "24.03": ("8.6.3", "1.17", None),
        "24.04": (None, "1.17.3", None),
        "24.05": (None, "1.18.0", None),
        "24.06": (None, "1.18.0", None),
        "24.07": (None, "1.18.1", None),
        "24.08": ("10.3.0.26", "1.18.1", "2024.0.0"),
        "24.09": (None, "1.19.2", None),
        "24.10": ("10.5.0.18", "1.19.2", "2024.0.0"),
        "24.11": (None, "1.19.2", None),
        "24.12": ("10.7", "1.20.1", "2024.5"),
        "25.01": ("10.8.0.43", "1.20.1", "2024.5.0"),
        "25.02": ("10.8", "1.20.1", "2025.0"),
        "25.03": (None, "1.21.0", None),
        "25.04": (None, "1.21.0", None),
        "25.05": (None, "1.22.0", None),
        "25.06": ("10.11.0.33", "1.22.0", "2025.1.0"),
        "25.07": (None, "1.22.0", None),
        "25.08": (None, "1.23", None),
        "25.09": (None, "1.23.0", None),
        "25.10": (None, "1.23.1", None),
        "25.11": (None, "1.23.2", None),
        "25.12": (None, "1.23.2", "2025.4.0"),
        "26.01": ("10.14", "1.23.2", "2025.4.1"),
        "26.02": (None, "1.24.1", None),
        "26.03": (None, "1.24.2", None),
        "26.04": (None, "1.24.4", None),
        "26.05": (None, "1.24.4", None),
        "26.06": (None, "1.24.4", None),
        "26.07": (None, "1.27.0", None),
        "26.08": ("11.2.1.2", "1.28.0", "2026.3"),
        "26.09": (None, "1.30.0", "2026.3.1"),
        "26.10": (None, "1.30.0", "2026.4.1"),
    },
    DEEPSTREAM: {
        "7.0": ("8.6.1.6",),
        "7.1": ("10.3.0.26",),
        "8.0": ("10.9.0.34",),
        "9.0": ("10.14.1.48",),
        "9.1": ("10.16.0.72",),
        "9.2": ("10.16.0.72",),
    },
}
# By the major version that built a version-compatible plan: the last one that TensorRT promises will load it.
_LAST_MAJOR = {8: 10, 9: 10, 10: 11}


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdecimal()]


def _runtime_name(engine: BuiltEngine) -> str:
    return engine.description.runtime.lower().partition(" ")[0]


def _known_versions(runtime: str, server: str) -> dict[str, str]:
    """Return the runtime's version in each release where it is known, oldest first."""
    rows = {release: dict(zip(_RUNTIMES, row, strict=False)) for release, row in SHIPPED[server].items()}
    return {release: version for release, row in rows.items() if (version := row.get(runtime))}


def _can_load(engine: BuiltEngine, shipped: str) -> bool | None:
    """Whether that version of its runtime is sure to load the engine, or None if that is unknown."""
    there, built = _parse_version(shipped), _parse_version(engine.description.runtime.partition(" ")[2])
    # Some versions of TensorRT do not report their build number.
    there = there[: len(built)]
    if there == built[: len(there)]:
        return True if built and there == built else None
    if there < built:
        return False
    if _runtime_name(engine) != "tensorrt":
        return True
    if not engine.description.settings.get("version_compatible"):
        return False
    return True if there[0] <= _LAST_MAJOR.get(built[0], built[0]) else None


def latest_compatible(engine: BuiltEngine, server: str) -> str | None:
    """Return the latest release that is known to load the engine."""
    known = _known_versions(_runtime_name(engine), server)
    return next((release for release in reversed(known) if _can_load(engine, known[release])), None)


def compatibility_warning(engine: BuiltEngine, server: str, release: str | None) -> str | None:
    """Return a warning unless the release is known to load the engine. With no `release`, any one will do."""
    needed, runtime = engine.description.runtime, _runtime_name(engine)
    known = _known_versions(runtime, server)
    if not known:
        return f"no release of {server} ships {runtime}. Add a backend for it to the server, or use another `target`"
    if release is None:
        if latest_compatible(engine, server):
            return None
        newest = next(reversed(known))
        return (
            f"no known release of {server} is sure to load an engine of {needed}. "
            f"The newest whose {runtime} is known, {newest}, has {known[newest]} on x86. {_ADVICE}"
        )
    if release not in known:
        return f"the version of {runtime} in {server} {release} is unknown. Check that it is {needed}"
    loads = _can_load(engine, known[release])
    if loads:
        return None
    ships = f"{server} {release} has {runtime} {known[release]} on x86"
    if loads is None:
        return f"{ships}, and it is unknown whether it loads an engine of {needed}. Try it in the server's container"
    return f"{ships}, and {'cannot' if runtime == 'tensorrt' else 'may not'} load an engine of {needed}. {_ADVICE}"
