from dataclasses import replace

import pytest

from optimizer import SetupError
from optimizer.core.system import tools
from optimizer.core.system.targets import Node
from optimizer.pipeline.planning import node_assignment
from optimizer.recipe.parse import read_recipe
from optimizer.runtime.engines.cuda import Gpu

TARGETS = "{small: {backend: tensorrt, gpu: L4}, large: {backend: tensorrt, gpu: H100}}"


def node(name, gpu=None, **packages):
    gpus = (Gpu(f"NVIDIA {gpu}", "9.0", "13.0"),) if gpu else ()
    return Node(name, 16, "Some CPU", gpus, tools.inventory() | packages)


def test_each_target_goes_to_its_own_kind_of_gpu_with_that_nodes_versions(project):
    recipe = read_recipe(project.write("[calibrate, fp16, build]", target=TARGETS).path)
    nodes = [
        node("plain"),
        node("l4", "L4", tensorrt="10.1"),
        node("l40", "L40", tensorrt="10.1"),
        node("h100", "H100", tensorrt="11.0"),
    ]
    steps = node_assignment.place(recipe, nodes)
    small, large = (steps[f"build@{name}"] for name in ("small", "large"))
    assert (small.demand.nodes, small.demand.gpu, small.demand.cpus, small.versions["tensorrt"]) == (
        ("l4",),
        True,
        16,
        "10.1",
    )
    assert (large.demand.nodes, large.uses.device, large.versions["tensorrt"]) == (
        ("h100",),
        "NVIDIA H100 (SM 9.0)",
        "11.0",
    )
    assert (len(steps["fp16"].demand.nodes), steps["fp16"].demand.gpu, steps["export"].demand) == (4, False, None)
    with pytest.raises(SetupError, match="needs tensorrt on its node"):
        node_assignment.place(recipe, [nodes[1], node("bare", "H100")])


def test_a_node_with_other_code_is_refused(project):
    recipe, here = read_recipe(project.write("[build]").path), node_assignment.probe("here", {"CPU": 2})
    assert node_assignment.place(recipe, [here])["build@onnxruntime-cpu"].demand.nodes == ("here",)
    with pytest.raises(SetupError, match="Install the same commit"):
        node_assignment.place(recipe, [here, replace(here, id="old", code="0" * 64)])
