"""Carries a job to another machine with every file that it names, runs it there, and carries its outputs back."""

import io
import pickle
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from optimizer.core.options import paths_in
from optimizer.core.system import host
from optimizer.pipeline.execution.executor import Job, LocalExecutor, Outcome
from optimizer.runtime import Array, digests

# A folder's files by their names in it, or a file under the name "".
FileContents = Mapping[str, Array]


@dataclass(frozen=True)
class RemoteReply:
    outcome: Outcome
    outputs: dict[str, FileContents]
    log: bytes
    # What each path that was sent was called there.
    original_paths: dict[str, str]


def files_to_send(path: Path, job: Job) -> list[Path]:
    """Return the files to send for `path`. Of a data folder, those that the job's data sets read, even if hidden."""
    if not path.is_dir():
        return [path]
    readers = [data for data in job.context.data.values() if path in paths_in(data)]
    if readers and path not in paths_in(job.options):
        return sorted({file for data in readers for file in data.files_read(path)})
    return digests.files_in(path)


def read_files(path: Path, files: Iterable[Path]) -> FileContents:
    if not path.is_dir():
        return {"": np.fromfile(path, np.uint8)}
    return {file.relative_to(path).as_posix(): np.fromfile(file, np.uint8) for file in files}


def _write_files(contents: FileContents, path: Path) -> None:
    if "" not in contents:
        path.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        content.tofile(path / name)


def pack(job: Job) -> tuple[bytes, list[Path]]:
    """Return the job pickled with a number for each path in it, and those paths."""
    paths: dict[Path, int] = {}
    target = job.context.target and replace(job.context.target, node=None)
    context = replace(job.context, target=target, workspace=Path(), folder=Path(), hints=None)

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, Path) and value != Path():
                # Files that lie together here do there too.
                place = f"{digests.of_value(str(value.parent))[:8]}/{value.name}"
                return paths.setdefault(value, len(paths)), place, str(value)
            return None

    Packer(buffer := io.BytesIO()).dump(replace(job, context=context, log=Path()))
    return buffer.getvalue(), list(paths)


def run_packed(packed: bytes, *sent: FileContents) -> RemoteReply:
    """Run a packed job on this node, in a process of its own for the sake of its log, its timeout and its crashes."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, closing(LocalExecutor(1)) as executor:
        home, original_paths = Path(folder), dict[str, str]()

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, named: tuple[int, str, str]) -> Path:
                if str(path := home / named[1]) not in original_paths:
                    original_paths[str(path)] = named[2]
                    _write_files(sent[named[0]], path)
                return path

        job: Job = Unpacker(io.BytesIO(packed)).load()
        (home / "work").mkdir()
        context = replace(job.context, workspace=home / "work", folder=home, hints=host.cache_folder() / "hints")
        outcome = executor.submit(replace(job, context=context, log=home / "log")).result()
        written = [] if outcome.error else list(context.workspace.iterdir())
        outputs = {path.name: read_files(path, files_to_send(path, job)) for path in written}
        return RemoteReply(outcome, outputs, (home / "log").read_bytes(), original_paths)


def receive(job: Job, reply: RemoteReply) -> Outcome:
    """Write a remote job's log and outputs on this host, and return its outcome."""
    with job.log.open("ab") as log:
        log.write(reply.log)
    for kind, contents in reply.outputs.items():
        _write_files(contents, job.context.workspace / kind)
    there, error = reply.outcome.context, reply.outcome.error
    if error:
        for place, original in reply.original_paths.items():
            error = type(error)(str(error).replace(place, original))
    # What it discovered there are files of that node, which no key made here can cover.
    reusable = there.reusable and not there.discovered
    found = {name: getattr(there, name) for name in ("notes", "warnings", "unchanged", "missed")}
    context = replace(job.context, **found, reusable=reusable)
    return Outcome(context, reply.outcome.seconds, error)
