"""Decides which of a cluster's nodes can run each step. The device and tools in a step's key are then that node's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from optimizer.core.system import host, tools
from optimizer.core.system.targets import Node, Target
from optimizer.pipeline.planning.dag import plan_steps
from optimizer.pipeline.planning.steps import NodeDemand, Step
from optimizer.recipe import registry
from optimizer.recipe.parse import Recipe
from optimizer.runtime import SetupError
from optimizer.runtime.engines import cuda
from optimizer.runtime.packages import DISTRIBUTION

# Unless an entry says `cpus`. A step that measures time takes its whole node.
_DEFAULT_CPUS = 4


def probe(identifier: str, resources: Mapping[str, float]) -> Node:
    """Return a description of the node that this runs on. Ray hides the GPUs from a task that asked for none."""
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    gpus = cuda.gpus() if resources.get("GPU") else ()
    return Node(identifier, int(resources["CPU"]), host.cpu(), gpus, tools.inventory(), registry.own_code())


def _list_hardware(nodes: Sequence[Node]) -> str:
    return "; ".join(sorted({", ".join(map(str, node.gpus)) or node.cpu for node in nodes})) or "no node with a CPU"


def _assign_node(target: Target, nodes: Sequence[Node]) -> Target:
    """Return `target` on the commonest kind of node that can run it, or else on any: a deferred build needs no GPU."""
    placed = [replace(target, node=node) for node in nodes]
    fitting = [t for t in placed if t.index is not None or not t.definition.gpu]
    equipped = [t for t in fitting if t.node and all(tools.version(n, t.node.packages) for n in t.definition.tools)]
    choices = equipped or fitting or placed
    return min(choices, key=lambda t: (-sum(other.hardware() == t.hardware() for other in choices), t.hardware()))


def _compute_demand(step: Step, nodes: Sequence[Node]) -> NodeDemand:
    device, offered = step.uses.device or "", _list_hardware(nodes)
    if "no GPU" in device:
        wanted = step.target.gpu if step.target and step.target.gpu else "GPU"
        raise SetupError(f"{step.id} needs an NVIDIA {wanted}, and the cluster has: {offered}. Add such a node.")
    gpus = {str(gpu) for node in nodes for gpu in node.gpus if str(gpu) in device}
    devices = gpus | {node.cpu for node in nodes if node.cpu in device}
    fitting = [n for n in nodes if devices <= {n.cpu, *map(str, n.gpus)} and n.cpus >= (step.cpus or 1)]
    if not fitting:
        needs = sorted(devices)
        if step.cpus:
            needs.append(f"{step.cpus} CPUs")
        raise SetupError(f"{step.id} needs one node with {' and '.join(needs)}, and the cluster has: {offered}.")
    versions = {n.id: {tool: tools.version(tool, n.packages) for tool in step.tools} for n in fitting}
    if not (equipped := [node for node in fitting if all(versions[node.id].values())]):
        lacking = next(tool for tool, version in versions[fitting[0].id].items() if not version)
        raise SetupError(f"{step.id} needs {lacking} on its node. There, run: {tools.package(lacking).install_command}")
    chosen = min((versions[node.id] for node in equipped), key=repr)
    alike = [node for node in equipped if versions[node.id] == chosen]
    least = min(node.cpus for node in alike)
    cpus = least if step.uses.alone else step.cpus or min(least, _DEFAULT_CPUS)
    return NodeDemand(tuple(node.id for node in alike), cpus, bool(gpus), chosen)


def place(recipe: Recipe, nodes: Sequence[Node]) -> dict[str, Step]:
    """Return the recipe's steps, each with what it asks of the cluster unless it has to stay on this host."""
    ours = tools.version(DISTRIBUTION)
    if not nodes or any(tools.version(DISTRIBUTION, node.packages) != ours for node in nodes):
        raise SetupError(f"--ray: the cluster needs a node with a CPU, and {DISTRIBUTION} {ours} on each.")
    if others := [node for node in nodes if node.code not in (None, registry.own_code())]:
        raise SetupError(
            f"--ray: {DISTRIBUTION} differs from this host's on the nodes with {_list_hardware(others)}, "
            "although its version is the same. Install the same commit on each."
        )
    steps = plan_steps(replace(recipe, targets=[_assign_node(target, nodes) for target in recipe.targets]))
    for step in steps.values():
        if not (step.uses.local or step.definition.isolated or step.deferred):
            step.demand = _compute_demand(step, nodes)
    return steps
