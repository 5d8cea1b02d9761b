"""Whether a validated release gives what the model's own library does, on items that the run never saw.

    python benchmarks/fidelity.py --work DIR [--data DIR] [--shard 0/2] [--write] [GROUP | NAME ...]

The groups are `processors`, `architectures` and `sentence`, all tiny and random, and `published`, which downloads
models and needs `--data`. What is expected comes from each library's public calls, and shares no code with `fidelity`.

    right       validated, and the same as the library
    refused     the run, or `predict`, stops with an error about the model
    different   validated, and not the same
    crashed     any other failure

Outcomes are kept in the work folder. `--write` makes `docs/models.md` of them. The exit status is 1 for the last two.
"""

import argparse
import json
import pickle
import re
import shutil
import sys
import traceback
from collections import Counter
from concurrent.futures import Future
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import yaml

import optimizer
from optimizer.core.system import tools
from optimizer.pipeline.execution import executor, worker
from optimizer.runtime import packages

GROUPS = {
    "architectures": "Transformers architectures",
    "sentence": "Sentence Transformers",
    "processors": "Image processors",
    "published": "Published models",
}
PAGE = Path(__file__).parents[1] / "docs" / "models.md"
HEAD = """# Supported models

`benchmarks/fidelity.py` writes this page, with Transformers {transformers} and Sentence Transformers {sentence}.
Each entry is a release that was built with default settings, and then held against its library on items that the run
had not seen: a long text, a wide and a tall image, each alone and in one batch. All but the published models are tiny
and random. A model that is not listed is [judged](fidelity.md) in the same way when you run it.
"""


def _in_this_process(self, job):
    job.log.touch()
    future = Future()
    future.set_result(worker.perform(pickle.loads(pickle.dumps(job))))
    return future


def _without_libraries():
    installed = packages.installed
    return patch.object(packages, "installed", lambda name: None if "transformers" in name else installed(name))


def attempt(case, folder):
    """Return the outcome and a few words on it. A case gives its recipe, and a check of the release's folder."""
    recipe, check = case.build(folder)
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"model": "model", "passes": ["build"]} | recipe))
    try:
        # Each step would otherwise import PyTorch again, which takes longer than a tiny model's whole run.
        quickly = patch.object(executor.LocalExecutor, "submit", _in_this_process)
        with _without_libraries() if case.bare else nullcontext(), nullcontext() if "model" in recipe else quickly:
            manifest = optimizer.run(folder / "recipe.yaml", out=folder / "out", cache_dir=folder / "cache", jobs=1)
        problem = check(folder / "out")
    except optimizer.InputError as error:
        return "refused", " ".join(str(error).replace(str(folder), ".").split())
    judged = manifest["fidelity"]
    return ("different", problem) if problem else ("right", " and ".join(judged.get("stages", ())) or "nothing")


def run_case(case, work):
    folder = work / re.sub(r"\W+", "-", f"{case.group} {case.task} {case.name} {'bare' * case.bare}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with (folder / "log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            outcome, detail = attempt(case, folder)
        except Exception as error:
            traceback.print_exc()
            outcome, detail = "crashed", " ".join(repr(error).split())
    row = {"group": case.group, "name": case.name, "task": case.task, "bare": case.bare}
    (folder / "outcome.json").write_text(json.dumps(row | {"outcome": outcome, "detail": detail}))
    print(f"{outcome:9} {case.name}{' (no library)' * case.bare}: {detail[:330]}", flush=True)
    for name in ("cache", "out", "model") if outcome == "right" else ():
        shutil.rmtree(folder / name, ignore_errors=True)
    return outcome


def _cause(detail):
    """Return the setting or the module that a refusal names, or else its first words."""
    named = re.search(r"`[^`]+` in [\w/.]+json", detail)
    return named[0] if named else re.split(r"\. |\n", re.sub(r"^(\S+: )*(\w+ failed: )?", "", detail))[0][:130]


def _section(title, rows):
    counts = Counter(row["outcome"] for row in rows)
    yield f"\n## {title}\n\n{', '.join(f'{count} {outcome}' for outcome, count in counts.most_common())}.\n"
    yield "| For | Outcome | Which |\n|---|---|---|"
    groups = {}
    for row in sorted(rows, key=lambda row: (row["task"], row["outcome"] != "right", row["name"].lower())):
        outcome = "right" if row["outcome"] == "right" else f"{row['outcome']}: {_cause(row['detail'])}"
        groups.setdefault((row["task"], outcome), []).append(row["name"])
    yield from (f"| {task} | {outcome} | {'; '.join(names)} |" for (task, outcome), names in groups.items())


def page(work):
    rows = [json.loads(path.read_bytes()) for path in work.glob("*/outcome.json")]
    lines = [
        HEAD.format(
            transformers=tools.version("transformers"), sentence=tools.version("sentence-transformers")
        ).rstrip()
    ]
    for group, title in GROUPS.items():
        for bare, suffix in ((False, ""), (True, ", from an ONNX folder with no library installed")):
            if own := [row for row in rows if (row["group"], row["bare"]) == (group, bare)]:
                lines += _section(title + suffix, own)
    return "\n".join([*lines, ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if arguments.write:
        PAGE.write_text(page(arguments.work), encoding="utf-8")
        return 0
    groups = [group for group in GROUPS if group != "published" or arguments.data]
    cases = [case for group in groups for case in import_module(f"fidelity_{group}").cases(arguments.data)]
    cases = [case for case in cases if not arguments.names or {case.group, case.name} & set(arguments.names)]
    shard, shards = map(int, arguments.shard.split("/"))
    counts = Counter(run_case(case, arguments.work.absolute()) for case in cases[shard::shards])
    print(dict(counts))
    return int(bool(counts["different"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
