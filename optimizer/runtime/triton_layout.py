"""The names and files of Triton's model for raw items, which `packaging` writes and `triton_model` reads."""

from typing import Any

from optimizer.runtime.engines import Engine
from optimizer.runtime.settings import Settings

# What follows the engine's name in its own.
RAW = "-raw"
# Its input and its output.
ITEM, RESULT = "item", "result"
# In its version's folder: `Served`, and the `Processor`.
SERVED, TASK_FOLDER = "served.json", "task"


def config_type(dtype: str) -> str:
    """Return a model configuration's name for one of NumPy's types."""
    return f"TYPE_{dtype.upper().replace('FLOAT', 'FP').replace('OBJECT', 'STRING')}"


def model_names(engine: Engine, name: str) -> list[str]:
    """Return a server's name for each of the engine's `stages`."""
    return [name if graph.folder == engine.folder else f"{name}-{graph.folder.name}" for graph in engine.stages]


class ServedGraph(Settings):
    model: str
    # 0 if Triton does not batch it.
    max_batch_size: int
    # The model's types that the engine holds as others.
    types: dict[str, str]


class Served(Settings):
    """What the model for raw items knows of the engine that it calls."""

    # Its description, as JSON.
    engine: dict[str, Any]
    # In the order of `Engine.stages`.
    graphs: list[ServedGraph]
