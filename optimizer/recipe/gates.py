"""The gates that a recipe has without writing them, and the options that one gate takes over from another."""

from dataclasses import replace

from optimizer.core.options import usercode
from optimizer.recipe import registry
from optimizer.recipe.chain import Chain
from optimizer.recipe.defaults import ACCURACY_GATE, BASELINE_GATE
from optimizer.recipe.entries import Entry, unique_id
from optimizer.recipe.parse import Recipe


def with_all_gates(recipe: Recipe) -> Recipe:
    """Return a copy of `recipe` with every gate that will run, and each with all of its options."""
    recipe = _with_default_gate(recipe, ACCURACY_GATE)
    if recipe.baseline:
        recipe = _with_default_gate(recipe, BASELINE_GATE)
    return _with_inherited_options(recipe)


def gated_data(recipe: Recipe) -> frozenset[str]:
    """Return the data sets that accuracy is judged on."""
    return frozenset(name for entry in recipe.entries.values() if (name := entry.traits.gated_data))


def may_guess_preprocessing(recipe: Recipe) -> bool:
    """Return False if the recipe names no task, and has functions or shapes that count on default preprocessing."""
    own = (entry.traits.sets_shapes or usercode.named_in(entry.options) for entry in recipe.entries.values())
    return recipe.task is not None or not any(own)


def _with_default_gate(recipe: Recipe, gate: str) -> Recipe:
    """Return `recipe` with `gate` after each engine, on the targets for which it has none: nothing unproven ships."""
    chain, entries = Chain(recipe), dict(recipe.entries)
    written = [(entry, chain.producer(entry, "engine")) for entry in chain.order if entry.name == gate]
    # What is selected is what goes to production, so one comparison after the selection stands for all.
    shared = [entry for entry, engine in written if gate == BASELINE_GATE and engine and engine.definition.gathers]
    for build in chain.order:
        if "engine" not in build.definition.gives or build.definition.gathers:
            continue
        own = [entry for entry, engine in written if engine is build] + shared
        ungated = [t.name for t in chain.targets[build.id] if not any(t in chain.targets[g.id] for g in own)]
        if ungated:
            name = unique_id(gate, set(entries))
            options = registry.get(gate).options()
            entries[name] = Entry(name, gate, options, needs=(build.id,), only=tuple(ungated), place=build.place)
    return replace(recipe, entries=entries)


def _with_inherited_options(recipe: Recipe) -> Recipe:
    chain, entries = Chain(recipe), dict(recipe.entries)
    gates = [entry for entry in chain.order if entry.name == ACCURACY_GATE]
    for entry in chain.order:
        if entry.definition.inherit and gates:
            engine = chain.producer(entry, "engine")
            source = next((gate for gate in gates if chain.producer(gate, "engine") is engine), gates[0])
            entries[entry.id] = replace(entry, options=entry.definition.inherit(entry.options, source.options))
    return replace(recipe, entries=entries)
