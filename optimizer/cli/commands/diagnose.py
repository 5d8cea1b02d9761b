"""`optimize diagnose`"""

from argparse import Namespace
from contextlib import ExitStack

from calibration import GraphError
from optimizer.cli.steps import progress
from optimizer.cli.terminal import warn
from optimizer.pipeline.plan import RunPlan
from optimizer.pipeline.planning.dag import plan_steps
from optimizer.pipeline.planning.steps import Step
from optimizer.recipe.parse import read_recipe
from optimizer.runs import partial_run
from optimizer.runtime import InputError


def _compare_data_sets(plan: RunPlan, subjects: list[Step]) -> None:
    from optimizer.pipeline.ranges import describe_mismatch

    by_statistics = {step.inputs["statistics"].step: step for step in subjects if "statistics" in step.inputs}
    for name, step in by_statistics.items():
        calibration, validation = plan.steps[name].uses.data["calibration"], step.uses.data["validation"]
        if calibration != validation and (mismatch := describe_mismatch(plan.job(step).context)):
            print(f"\ndata.{calibration} does not match data.{validation}:\n{mismatch}")
            print("Calibrate on samples like those that the engine will see, before you leave any layer in float.")


def main(arguments: Namespace) -> None:
    recipe = read_recipe(arguments.recipe, dict(arguments.set), arguments.target)
    data = next((name for name in ("tuning", "calibration") if name in recipe.data), next(iter(recipe.data)))
    with recipe.document.secrets.hidden_in_errors():
        steps = plan_steps(recipe, diagnosis=data)
    subjects = [step for step in steps.values() if step.definition.diagnose and not step.instead_of]
    if not subjects:
        raise InputError(
            f"{arguments.recipe} lowers no precision, so there is nothing to diagnose. It has no `int8` or `fp16`."
        )
    if data not in ("tuning", "calibration"):
        warn(f"diagnosing on `{data}`. A fix tuned on the data that a gate reads flatters that gate.")
    needed = [need for step in subjects for need in step.waits_for]
    with ExitStack() as stack:
        with progress() as listener:
            cache_dir, jobs = arguments.cache_dir, arguments.jobs
            run = partial_run(recipe, steps, needed, cache_dir=cache_dir, jobs=jobs, listener=listener)
            plan = stack.enter_context(run)
        _compare_data_sets(plan, subjects)
        for step in subjects:
            assert step.definition.diagnose is not None
            print(f"\n{step.id}, on the {data} data:", flush=True)
            try:
                print("\n".join(step.definition.diagnose(step.options, plan.job(step).context)))
            except (GraphError, InputError) as error:
                raise InputError(f"{step.where}: {error}") from error
