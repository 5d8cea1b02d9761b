"""Models, data and releases that are fsspec URLs. Each is copied to this host, and kept while it stays the same."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from optimizer.core.storage import onnx_files
from optimizer.core.storage.atomic import replacing, write_text
from optimizer.core.system import host, tools
from optimizer.runtime import InputError, OptimizeError, SetupError, digests
from optimizer.runtime.files import is_inside

# What a store changes whenever a file's content does. A size and a time are not enough.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "generation")
# Short, so that a store that is down is soon known to be. FSSPEC_S3_CONFIG_KWARGS replaces them.
_S3_PATIENCE = {"connect_timeout": 5, "read_timeout": 30, "retries": {"max_attempts": 1}}


def is_url(location: object) -> bool:
    return isinstance(location, str) and re.match(r"(?!hf:|timm:)[a-zA-Z][\w+.-]+://", location) is not None


def without_credentials(url: str) -> str:
    """Return the text without the credentials that a URL can hold."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url) if is_url(url) else url


def local_name(url: str) -> str:
    """Return a folder name for a URL's local copy. It tells queries and users apart, and shows neither."""
    return digests.of_value(url if "?" in url else url.rstrip("/"))[:16]


def open_url(url: str) -> tuple[Any, str]:
    """Return the file system, and the path in it."""
    s3 = url.startswith(("s3://", "s3a://"))
    tools.require(["fsspec", "s3fs"] if s3 else ["fsspec"], without_credentials(url))
    import fsspec

    patient = s3 and "config_kwargs" not in fsspec.config.conf.get("s3", {})
    timeouts = {"config_kwargs": _S3_PATIENCE} if patient else {}
    options = {"use_listings_cache": False, "skip_instance_cache": True, **timeouts}
    try:
        system, path = fsspec.core.url_to_fs(url, **options)
    except ValueError as error:
        raise InputError(f"{without_credentials(url)} is not a kind of URL that fsspec knows ({error}).") from error
    except ImportError as error:
        raise SetupError(f"{without_credentials(url)} needs a package that is not installed: {error}") from error
    if patient:
        system.retries = 2
    return system, path if path.endswith("://") else path.rstrip("/")


def cause(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}".strip()
    return re.sub(r"\w+://\S+", lambda found: without_credentials(found[0]), text)[:300]


@contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except OptimizeError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{without_credentials(url)} does not exist.") from error
    except Exception as error:
        problem = f"{without_credentials(url)} cannot be reached ({cause(error)})"
        raise SetupError(f"{problem}. Check the endpoint and credentials.") from error


def _sync(system: Any, source: str, facts: dict[str, Any], path: Path, known: dict[str, Any]) -> None:
    version = next((facts[key] for key in _VERSION_KEYS if facts.get(key)), None)
    # The path of an HTTP file is its whole URL, with any credentials.
    key = digests.of_value(source)
    if version is None or not path.is_file() or known.get(key) != [version, digests.of_file(path)]:
        with replacing(path) as partial:
            system.get_file(source, str(partial))
        known[key] = [version, digests.of_file(path)]


def _sibling(path: str, name: str) -> str:
    """Return the file `name` beside `path`, with its HTTP query, which may choose the version or grant access."""
    file, mark, query = path.partition("?") if is_url(path) else (path, "", "")
    return f"{file.rpartition('/')[0]}/{name}{mark}{query}"


def localize(url: str) -> Path:
    """Return a local copy of the file or folder, under its own name. An ONNX file's external weights come with it."""
    system, root = open_url(url)
    home = host.cache_folder() / "downloads" / local_name(url)
    local, index = home / "files" / (PurePosixPath(without_credentials(url)).name or "data"), home / "index.json"
    home.mkdir(parents=True, exist_ok=True)
    with reaching(url), FileLock(home / "lock"):
        known = json.loads(index.read_bytes()) if index.exists() else {}
        if (facts := system.info(root))["type"] == "directory":
            found = {n.removeprefix(f"{root}/"): f for n, f in system.find(root, detail=True).items() if n[-1] != "/"}
            for name in filter(is_inside, found):
                _sync(system, f"{root}/{name}", found[name], local / name, known)
            for path in [p for p in local.rglob("*") if p.is_file() and p.relative_to(local).as_posix() not in found]:
                path.unlink()
        else:
            _sync(system, root, facts, local, known)
            if local.suffix.lower() == ".onnx":
                for name in onnx_files.external_names(local):
                    source = _sibling(root, name)
                    with reaching(f"{without_credentials(url).rpartition('/')[0]}/{name}"):
                        _sync(system, source, system.info(source), local.parent / name, known)
        write_text(index, json.dumps(known))
    return local


def local_path(location: object) -> Path:
    return localize(str(location)) if is_url(location) else Path(str(location))
