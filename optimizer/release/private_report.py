"""The report with the user's samples in it. It lies beside a release on this host, and is never part of one."""

from contextlib import suppress
from pathlib import Path

from optimizer.core.storage import remote
from optimizer.core.storage.atomic import write_text
from optimizer.release.folders import LocalFolder
from optimizer.release.manifest import Manifest
from optimizer.release.report import page

_SUFFIX = ".samples.html"
_MARK = "<!-- Written by optimize. It shows samples of your data. -->\n"


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MARK)) == _MARK.encode()


def report_path(folder: str, name: str) -> Path:
    """Return where the report of the run in `folder` lies. For a URL, to which no sample is sent, under `out`."""
    local = Path("out", name) if remote.is_url(folder) else LocalFolder(Path(folder)).path
    return local.with_name(local.name + _SUFFIX)


def replace_report(path: Path, manifest: Manifest | None) -> None:
    """Write the report, or with no `manifest`, remove an earlier one."""
    # A mounted volume may be writable where its parent is not, and a release needs no such report.
    with suppress(OSError):
        if path.exists() and not _is_ours(path):
            return
        if manifest is None:
            path.unlink(missing_ok=True)
        else:
            write_text(path, _MARK + page.render(manifest))
