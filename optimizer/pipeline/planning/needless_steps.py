"""Which steps are no longer worth running, once others have failed."""

from collections.abc import Collection, Mapping

from optimizer.pipeline.planning.steps import Step, gates_of


def _with_dependants(names: Collection[str], steps: Mapping[str, Step]) -> set[str]:
    """Return `names` and the steps that cannot run without them. A selection can, while it has any other engine."""
    found = set(names)
    for step in steps.values():
        lost = [link.step in found for link in step.inputs.values()]
        if any(lost) and (all(lost) or not step.definition.gathers):
            found.add(step.id)
    return found


def find_needless(steps: dict[str, Step], failed: Collection[str]) -> set[str]:
    """Return the steps that serve no engine which can still be validated. `steps` must be in running order."""
    lost = _with_dependants(failed, steps)
    engines = {step.id for step in steps.values() if "engine" in step.definition.gives}
    unprovable = {engine for engine in engines if any(gate.id in lost for gate in gates_of(engine, steps))}
    found = _with_dependants(lost | unprovable, steps)
    if engines <= found:
        return set(steps)
    for name in reversed(steps):
        readers = {step.id for step in steps.values() if any(link.step == name for link in step.inputs.values())}
        if readers and readers <= found and name not in engines and not steps[name].definition.judge:
            found.add(name)
    return found
