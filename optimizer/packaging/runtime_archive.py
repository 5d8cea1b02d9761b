"""A zip of the runtime and the server, for a host on which optimize is not installed. Python imports from it."""

import io
import zipfile
from pathlib import Path

from optimizer.core.system import tools
from optimizer.runtime import digests, plugins
from optimizer.runtime.packages import DISTRIBUTION

ARCHIVE = "optimizer.zip"
_COMMAND = (
    "__init__",
    "__main__",
    "cli/__init__",
    "cli/api_keys",
    "cli/terminal",
    "cli/commands/__init__",
    "cli/commands/serve",
)


def runtime_archive() -> bytes:
    """Return it, with the metadata through which tasks and backends are found. Equal code gives equal bytes."""
    package, info = Path(__file__).parents[1], "recipe_optimizer.dist-info"
    sources = [package / f"{name}.py" for name in _COMMAND]
    sources += digests.files_in(package / "runtime") + digests.files_in(package / "server")
    files = {file.relative_to(package.parent).as_posix(): file.read_bytes() for file in sources}
    points = []
    for group in (plugins.TASKS, plugins.BACKENDS):
        own = (point for point in plugins.entry_points(group) if point.dist and point.dist.name == DISTRIBUTION)
        points += [f"[{group}]", *(f"{point.name} = {point.value}" for point in own)]
    files[f"{info}/entry_points.txt"] = "\n".join(points).encode()
    files[f"{info}/METADATA"] = f"Name: {DISTRIBUTION}\nVersion: {tools.version(DISTRIBUTION)}\n".encode()
    with zipfile.ZipFile(written := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return written.getvalue()
