"""Builds a plan with the optimisation profiles that it is fastest with, and that TensorRT can start it with."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from calibration.rewrites import qdq_pairs
from optimizer.backends import BuildRequest
from optimizer.backends.tensorrt import plans
from optimizer.backends.tensorrt.options import TensorRtOptions
from optimizer.runtime import SetupError, StepError
from optimizer.runtime.engines.tensorrt import PlanFile, PlanRunner
from optimizer.runtime.generation import PAST
from optimizer.runtime.profiles import CORNERS, Profile

_Request = BuildRequest[TensorRtOptions]
_UNFUSED = "TensorRT 8 could not start this plan with a profile for fused attention, so it has none and may be slower"


def _has_attention(model: ir.Model) -> bool:
    products = (node for node in model.graph if node.op_type == "MatMul")
    has_softmax = any(node.op_type == "Softmax" for node in model.graph)
    return has_softmax and any(not qdq_pairs.is_weight(node.inputs[1]) for node in products)


def _at_opt(profile: Profile) -> Profile:
    return {name: span | dict.fromkeys(CORNERS, span["opt"]) for name, span in profile.items()}


def _for_attention(request: _Request) -> list[Profile]:
    """Return a profile of a single shape if there is attention, which TensorRT fuses in no other."""
    grows = any(value.name.startswith(PAST) for value in request.model.graph.inputs if value.name)
    if not request.options.tune or grows or not _has_attention(request.model):
        return []
    return [profile for profile in map(_at_opt, request.profiles[:1]) if profile not in request.profiles]


def _with_profiles(request: _Request, added: list[Profile]) -> _Request:
    profiles = [*request.profiles, *added]
    if request.ties_to_first:
        typical = list(map(_at_opt, profiles))
        profiles.sort(key=lambda profile: (typical.index(_at_opt(profile)), profile != _at_opt(profile)))
    return replace(request, profiles=profiles)


def _starts(plan: plans.BuiltPlan, file: PlanFile) -> bool:
    """Whether each profile can be used. TensorRT 8.6 at times builds a plan with several that fails in its Myelin."""
    if file.found.strongly_typed or len(plan.profiles) < 2:
        return True
    try:
        with closing(PlanRunner(replace(file, path=plan.path))) as runner:
            for index in range(len(plan.profiles)):
                runner.use_profile(index)
    except (SetupError, RuntimeError):
        return False
    return True


def build_plan(model: ir.Model, request: _Request, file: PlanFile, folder: Path) -> plans.BuiltPlan:
    """Build `model`, in place of the request's, into `folder`. `file` says how it will be run."""
    wanted = _for_attention(request)
    # No two builds are alike, so a second one often starts where the first did not.
    for added in [wanted, wanted, []]:
        plan = plans.serialize(model, _with_profiles(request, added), file.found, folder)
        if _starts(plan, file):
            return plan if added == wanted else replace(plan, warnings=[*plan.warnings, _UNFUSED])
    raise StepError(
        f"{file.found.name} cannot start the plan that it built with several profiles. Its own reason is in this "
        "step's log. Give `shapes` one profile, or use a later TensorRT."
    )
