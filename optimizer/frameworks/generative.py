"""A Transformers model that generates, as a module of plain tensors with its cache among them."""

import inspect
from typing import Any

import torch

from optimizer.frameworks import InputSpec
from optimizer.runtime import InputError
from optimizer.runtime.generation import DECODER_IDS, IDS, LOGITS, MASK, PAST, POSITIONS, present

_BATCH, _NEW, _PAST = 2, 3, 5


class KvCacheWrapper(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives the cache as tensors. An encoder's output is no input: a build finds it, and computes it once."""

    def __init__(self, wrapped: Any, inputs: list[str]) -> None:
        super().__init__()
        self.wrapped, self.inputs = wrapped, inputs

    def forward(self, *tensors: Any) -> dict[str, Any]:
        from transformers import DynamicCache, EncoderDecoderCache

        given = dict(zip(self.inputs, tensors, strict=True))
        names = [name for name in self.inputs if name.startswith(PAST)]
        own = DynamicCache()
        for number, (key, value) in enumerate(zip(names[::2], names[1::2], strict=True)):
            keys, values = given.pop(key), given.pop(value)
            own.update(keys, values, number)
            # Updating has joined them to an empty tensor, which the graph need not repeat.
            own.layers[number].keys, own.layers[number].values = keys, values
        cache = EncoderDecoderCache(own, DynamicCache()) if DECODER_IDS in given else own
        logits = self.wrapped(**given, past_key_values=cache, use_cache=True).logits
        states = [state for layer in own.layers for state in (layer.keys, layer.values)]
        return {LOGITS: logits} | dict(zip(map(present, names), states, strict=True))


def _tokens(axis: str, length: int) -> InputSpec:
    return InputSpec(shape=("batch", axis), dtype="int64", example=(_BATCH, length))


def _prompt_inputs(module: Any) -> dict[str, InputSpec]:
    config = module.config
    if not config.is_encoder_decoder:
        specs = {IDS: _tokens("sequence", _NEW), MASK: _tokens("total", _PAST + _NEW)}
        takes_positions = POSITIONS in inspect.signature(module.forward).parameters
        return specs | {POSITIONS: _tokens("sequence", _NEW)} if takes_positions else specs
    if module.main_input_name == IDS:
        specs = {IDS: _tokens("source", 16), MASK: _tokens("source", 16)}
    elif module.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        specs = {"input_features": InputSpec(shape=("batch", config.num_mel_bins, 2 * config.max_source_positions))}
    else:
        raise InputError(f"an encoder that takes `{module.main_input_name}` cannot generate here. Give `task: none`.")
    return specs | {DECODER_IDS: _tokens("sequence", _NEW)}


def input_specs(module: Any) -> dict[str, InputSpec]:
    """Return the inputs to export with. The cache's layers and sizes are those that one call of the model leaves."""
    specs = _prompt_inputs(module)
    shapes = {name: spec.example or (_BATCH, *map(int, spec.shape[1:])) for name, spec in specs.items()}
    first = {name: torch.ones(shapes[name], dtype=getattr(torch, spec.dtype)) for name, spec in specs.items()}
    with torch.no_grad():
        cache = module(**first | {MASK: first[IDS]} if IDS in first else first, use_cache=True).get("past_key_values")
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    if not layers or any(getattr(getattr(layer, "keys", None), "ndim", 0) != 4 for layer in layers):
        raise InputError("the model's state is not a cache of keys and values. Export with `args: {use_cache: false}`.")
    side = ".decoder" if DECODER_IDS in specs else ""
    for number, layer in enumerate(layers):
        for kind, state in (("key", layer.keys), ("value", layer.values)):
            _, heads, _, size = state.shape
            spec = InputSpec(shape=("batch", heads, "past", size), example=(_BATCH, heads, _PAST, size))
            specs[f"{PAST}{number}{side}.{kind}"] = spec
    return specs
