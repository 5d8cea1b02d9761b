import numpy as np

from optimizer import InputError
from passes.select import fastest


def test_select_publishes_one_engine_and_a_losers_failure_does_not_fail_the_run(project):
    passes = """[fp16, build: {id: half}, parity: {metrics: {max_abs_error: {max: 0}}},
                 build: {id: full, needs: export}, select: {needs: [half, full], seconds: 0.1}]"""
    manifest = project.run(passes)
    assert [engine["id"] for engine in manifest["engines"]] == ["full@onnxruntime-cpu"]
    assert manifest["rejected"][0]["selection"].startswith(
        "it failed its gates: with real FP16 rounding, max_abs_error"
    )
    assert len(list(project.out.glob("engines/*"))) == 1


def test_a_branch_that_misses_its_budget_is_rejected_and_a_mistake_in_one_is_not(project):
    passes = "[calibrate, int8: %s, build: {id: low}, build: {id: full, needs: export}, select: {needs: [low, full]}]"
    manifest = project.run(passes % "{budget: {relative_error: {max: 1e-9}}}")
    assert manifest["status"] == "validated"
    assert "the budget cannot be met" in manifest["rejected"][0]["selection"]
    project.fails(InputError, "nothing", passes % "{exclude: nothing}")


def test_a_gain_within_the_noise_goes_to_the_more_precise_engine():
    steady = np.ones(100)
    assert fastest({"fp32": steady, "int8": 0.98 * steady}) == "fp32"
    assert fastest({"fp32": steady, "int8": np.repeat([0.8, 1.2], [60, 40])}) == "fp32"
    assert fastest({"fp32": steady, "fp16": 0.9 * steady, "int8": 0.89 * steady}) == "fp16"
    assert fastest({"fp32": steady, "int8": 0.95 * steady}) == "int8"
