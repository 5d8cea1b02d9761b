"""`optimize plan`"""

from argparse import Namespace
from dataclasses import replace
from textwrap import shorten

from optimizer.cli.terminal import print_json, table, warn
from optimizer.pipeline.caching.cache import Cache
from optimizer.pipeline.caching.store import StepStore
from optimizer.pipeline.explain import explain
from optimizer.pipeline.planning import preflight
from optimizer.pipeline.planning.dag import plan_steps
from optimizer.recipe.parse import Recipe, read_recipe
from optimizer.release.reading import locate_release
from optimizer.runtime.errors import combine_errors


def main(arguments: Namespace) -> None:
    recipe = read_recipe(arguments.recipe, dict(arguments.set), arguments.target)
    with recipe.document.secrets.hidden_in_errors():
        _show(recipe, arguments)


def _show(recipe: Recipe, arguments: Namespace) -> None:
    steps = plan_steps(replace(recipe, baseline=arguments.baseline and locate_release(arguments.baseline)))
    cache = Cache(arguments.cache_dir)
    with cache.scratch():
        rows = explain(steps, StepStore(recipe, cache))
    if any(row["status"] == "run" for row in rows):
        readable = {name: data for name, data in recipe.data.items() if not data.staging()}
        for own in preflight.by_stage(steps):
            if problems := preflight.input_problems(own, preflight.source_outline(own), readable):
                raise combine_errors(problems)
    lacking = list(dict.fromkeys(map(str, preflight.setup_problems(steps))))
    if arguments.json:
        print_json({"steps": rows, "problems": lacking})
        return
    cells = [
        (row["id"], row["status"], shorten(", ".join(row["needs"]), 90) or "-", "; ".join(row["reasons"]))
        for row in rows
    ]
    print(table(("Step", "Status", "After", "Why"), cells))
    for problem in lacking:
        warn(problem)
