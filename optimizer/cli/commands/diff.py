"""`optimize diff`"""

import json
import re
from argparse import Namespace
from typing import Any

from optimizer.cli.terminal import print_json, table, warn
from optimizer.release.diff import diff_manifests
from optimizer.release.reading import locate_release, read_manifest

_CLASSES_SHOWN = 20


def _brief(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.6g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if re.fullmatch("[0-9a-f]{40,}", text):
        return text[:12]
    return text if len(text) <= 60 else f"{text[:57]}..."


def main(arguments: Namespace) -> None:
    paths = map(locate_release, (arguments.first, arguments.second))
    found = diff_manifests(*(read_manifest(p.parent if p.is_file() else p, allow_failed=True) for p in paths))
    for warning in found["warnings"]:
        warn(warning)
    if arguments.json:
        print_json(found)
        return
    for aspect, changes in found["changes"].items():
        if changes:
            rows = [(change["name"], _brief(change["before"]), _brief(change["after"])) for change in changes]
            if aspect == "classes" and len(rows) > _CLASSES_SHOWN:
                rows[_CLASSES_SHOWN:] = [(f"{len(rows) - _CLASSES_SHOWN} more, with --json", "", "")]
            print(table((aspect.title(), "Before", "After"), rows), end="\n\n")
    if same := [aspect for aspect, changes in found["changes"].items() if not changes]:
        print(f"The same: {', '.join(same)}.")
