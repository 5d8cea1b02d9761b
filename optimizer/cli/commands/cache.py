"""`optimize cache`"""

import math
from argparse import Namespace
from datetime import datetime

from optimizer.backends import parse_bytes
from optimizer.cli.terminal import print_json, table
from optimizer.pipeline.caching.cache import Cache
from optimizer.release.report.summary import format_size
from optimizer.runtime import InputError

_DEFAULT_DAYS = 30


def _prune(cache: Cache, arguments: Namespace) -> None:
    limit = math.inf
    if arguments.all:
        limit = 0
    elif arguments.max_size is not None:
        try:
            limit = parse_bytes(arguments.max_size)
        except ValueError as error:
            raise InputError(f"--max-size: {error}") from error
    default = _DEFAULT_DAYS if limit == math.inf else math.inf
    days = default if arguments.older_than is None else arguments.older_than
    dropped, freed = cache.prune(max_bytes=limit, max_age=days * 86400)
    if arguments.json:
        print_json({"pruned": dropped, "bytes": freed})
    else:
        print(f"Pruned {dropped} steps, and freed {format_size(freed)}.")


def main(arguments: Namespace) -> None:
    cache = Cache(arguments.cache_dir)
    if arguments.action == "prune":
        _prune(cache, arguments)
        return
    entries = cache.entries()
    total = sum({digest: count for entry in entries for digest, count in entry["objects"].items()}.values())
    if arguments.json:
        print_json({"folder": str(cache.folder), "bytes": total, "steps": entries})
        return
    rows = []
    for entry in entries:
        used = f"{datetime.fromtimestamp(entry['used']):%Y-%m-%d %H:%M}"
        rows.append((entry["key"][:12], entry["pass"], format_size(sum(entry["objects"].values())), used))
    print(table(("Key", "Pass", "Size", "Last used"), rows))
    print(f"\n{len(entries)} steps, {format_size(total)}, in {cache.folder}")
