"""Loads a state dict, safetensors or a Lightning checkpoint into a module, and runs none of the file's code."""

import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from optimizer.core.storage import onnx_files
from optimizer.core.system import tools
from optimizer.runtime import InputError

# Where training loops keep the weights, beside the optimiser's state.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net", "module")
_MAX_LISTED = 8


class _Placeholder:
    """Stands for every class and function that a checkpoint names, such as that of its hyperparameters."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def _load_file(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        tools.require(["safetensors"], path.name)
        from safetensors.torch import load_file

        return load_file(path)
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with torch.serialization.safe_globals([(_Placeholder, name) for name in foreign]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _read_state_dict(path: Path) -> dict[str, Any]:
    onnx_files.refuse_pointer(path)
    way_out = "Save it with `torch.save(model.state_dict(), ...)`, or as safetensors"
    try:
        stored = _load_file(path)
    except (InputError, ImportError):
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as weights alone ({type(error).__name__}). {way_out}.") from error
    while isinstance(stored, Mapping) and (keys := [k for k in _STATE_DICT_KEYS if isinstance(stored.get(k), Mapping)]):
        stored = stored[keys[0]]
    found = {k: v for k, v in stored.items() if isinstance(v, torch.Tensor)} if isinstance(stored, Mapping) else {}
    if not found:
        raise InputError(f"{path} holds no state dict. A pickled model is code, and is never loaded. {way_out}.")
    return found


def _wrapper_prefix(stored: Collection[str], wanted: Collection[str]) -> str:
    """Return what a wrapper, such as a LightningModule or DataParallel, put before the module's own names."""
    matches = Counter({"": 0})
    for name in stored:
        starts = [0, *(index + 1 for index, letter in enumerate(name) if letter == ".")]
        matches.update(name[:start] for start in starts if name[start:] in wanted)
    ranked = matches.most_common(2)
    if len(ranked) == 2 and ranked[0][0] and ranked[0][1] == ranked[1][1]:
        raise InputError(
            f"the weights hold the model twice, under `{ranked[0][0]}` and `{ranked[1][0]}`. Save only the one to ship."
        )
    return ranked[0][0]


def _list_names(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + rest


def load_into(module: Any, path: Path) -> list[str]:
    """Load the weights at `path` into `module`, and return warnings. A missing weight is an InputError."""
    stored, own = _read_state_dict(path), module.state_dict()
    prefix = _wrapper_prefix(stored, own)
    given = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    unexpected = [name for name in stored if not name.startswith(prefix) or name.removeprefix(prefix) not in own]
    # Of weights that are tied, safetensors stores one.
    loaded = {tensor.data_ptr() for name, tensor in own.items() if name in given}
    missing = [n for n, t in own.items() if n not in given and t.data_ptr() not in loaded]
    problems = {
        "Missing keys": [name for name in missing if not name.endswith("num_batches_tracked")],
        "Other shapes": [
            f"{name} is {list(given[name].shape)} and not {list(tensor.shape)}"
            for name, tensor in own.items()
            if name in given and given[name].shape != tensor.shape
        ],
    }
    if any(problems.values()):
        problems["Unexpected keys"] = unexpected
        lines = [f"{kind}: {_list_names(names)}" for kind, names in problems.items() if names]
        way_out = "Name the class that was trained, and give it the same `args`."
        raise InputError("\n  ".join([f"{path.name} does not fit the model.", *lines, way_out]))
    module.load_state_dict(given, strict=False)
    return [f"{path.name} has unexpected keys, which are left out: {_list_names(unexpected)}"] if unexpected else []
