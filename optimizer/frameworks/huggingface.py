"""`hf://org/name`, or a folder in the same layout: a Transformers model, with the head that its config names."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from optimizer.frameworks import Exported, ExportRequest, InputSpec, SourceRunner, generative, pytorch
from optimizer.frameworks.model_files import ADAPTER
from optimizer.frameworks.pretrained import load_pretrained
from optimizer.frameworks.stated.image_processor import processor_settings
from optimizer.frameworks.stated.tokenizer import library_tokenizer
from optimizer.runtime import InputError, suggest
from optimizer.runtime.preprocess.images import PIXEL_MASK

_TOKENS = InputSpec(shape=("batch", "sequence"), dtype="int64", example=(2, 16))
_WAVEFORM = InputSpec(shape=("batch", "samples"), example=(2, 16000))


class _LastMarkedToken(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Makes `hidden[mask, :]` give each row's last marked token alone.

    A classifier on an encoder-decoder picks all end tokens that way and keeps each row's last. As it is written, that
    gives a row its neighbour's token unless all rows have as many.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.unique_consecutive:
            return args[0][:1]
        mask = args[1][0] if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple) else None
        if isinstance(mask, torch.Tensor) and (mask.dtype, mask.ndim, args[0].ndim) == (torch.bool, 2, 3):
            last = (mask * torch.arange(mask.shape[1])).argmax(1)
            return args[0][torch.arange(mask.shape[0]), last]
        return func(*args, **(kwargs or {}))


def call_tower(module: Any, tower: str, inputs: dict[str, Any]) -> Any:
    """Return the embeddings that one side of a model such as CLIP gives."""
    result = getattr(module, f"get_{tower}_features")(**inputs)
    return result if isinstance(result, torch.Tensor) else result.pooler_output


class _PositionalWrapper(torch.nn.Module):  # type: ignore[misc]
    """Gives a Transformers model the positional inputs and the dict of tensors that the exporter needs."""

    def __init__(self, wrapped: Any, inputs: list[str], request: ExportRequest, untrained: Sequence[str]) -> None:
        super().__init__()
        self.wrapped, self.inputs = wrapped, inputs
        self.outputs, self.tower = request.options.outputs, request.tower
        self.untrained_pooler = any("pooler." in name for name in untrained)
        classifies = type(wrapped).__name__.endswith("ForSequenceClassification")
        self.reads_end_token = classifies and wrapped.config.is_encoder_decoder
        if classifies and getattr(wrapped.config, "pad_token_id", 0) is None:
            # With none it refuses a batch. With one that no text holds, it reads the last token, as of a lone text.
            wrapped.config.pad_token_id = -1

    def forward(self, *tensors: Any) -> dict[str, Any]:
        given = dict(zip(self.inputs, tensors, strict=True))
        if self.tower:
            return {f"{self.tower}_embeds": call_tower(self.wrapped, self.tower, given)}
        with _LastMarkedToken() if self.reads_end_token else nullcontext():
            result = self.wrapped(**given)
        found = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
        if missing := [name for name in self.outputs if name not in found]:
            raise InputError(f"there is no output `{missing[0]}`. {suggest(missing[0], found)}")
        if self.untrained_pooler and not self.outputs:
            found.pop("pooler_output", None)
        # Beside a task's head, hidden states are a by-product that an engine should not have to write.
        kept = [name for name in found if "hidden_state" not in name] if "logits" in found else found
        return {name: found[name] for name in self.outputs or kept}


def _audio_inputs(request: ExportRequest) -> dict[str, InputSpec]:
    """Return an audio model's inputs. One trained without a mask gets none: it expects padding with silence."""
    if processor_settings(request.files, "feature_extractor")[1].get("return_attention_mask"):
        return {"input_values": _WAVEFORM, "attention_mask": _WAVEFORM.model_copy(update={"dtype": "int64"})}
    return {"input_values": _WAVEFORM}


def _image_inputs(module: Any, request: ExportRequest) -> dict[str, InputSpec]:
    config, images = getattr(module.config, "vision_config", module.config), request.images
    channels = getattr(config, "num_channels", 3)
    if images.varies:
        spec = InputSpec(shape=("batch", channels, "height", "width"), example=(2, channels, 256, 320))
        return {"pixel_values": spec}
    size: Any = images.size or getattr(config, "image_size", 224)
    sides = (size, size) if isinstance(size, int) else size
    specs = {"pixel_values": InputSpec(shape=("batch", channels, *sides))}
    if images.masked and PIXEL_MASK in inspect.signature(module.forward).parameters:
        specs[PIXEL_MASK] = InputSpec(shape=("batch", *sides), dtype="int64")
    return specs


def _input_specs(module: Any, request: ExportRequest) -> dict[str, InputSpec]:
    """Return the inputs to export with, for an image, audio or text model."""
    config = module.config
    accepted = inspect.signature(module.forward).parameters
    if request.tower == "text":
        tokenizer = library_tokenizer(request.files)
        masked = tokenizer is None or "attention_mask" in tokenizer.model_input_names
        short = _TOKENS.model_copy(update={"example": (2, min(16, config.text_config.max_position_embeddings - 1))})
        return dict.fromkeys(["input_ids", "attention_mask"] if masked else ["input_ids"], short)
    if request.tower or module.main_input_name == "pixel_values":
        return _image_inputs(module, request)
    if module.main_input_name == "input_values":
        return _audio_inputs(request)
    if module.main_input_name != "input_ids":
        raise InputError(f"the model takes `{module.main_input_name}`. Describe it with `export: {{inputs: ...}}`.")
    specs = {"input_ids": _TOKENS, "attention_mask": _TOKENS}
    if "token_type_ids" in accepted and getattr(config, "type_vocab_size", 0) > 1:
        specs["token_type_ids"] = _TOKENS
    # An encoder-decoder with a classifying head makes its decoder's input itself.
    if "decoder_input_ids" in accepted and not type(module).__name__.endswith(("Classification", "QuestionAnswering")):
        specs["decoder_input_ids"] = InputSpec(shape=("batch", "target"), dtype="int64", example=(2, 8))
    return specs


def _load(request: ExportRequest) -> tuple[Any, list[str]]:
    module, untrained = load_pretrained(request)
    module.config.use_cache = request.generates
    if request.tower and not hasattr(module, f"get_{request.tower}_features"):
        raise InputError(f"{type(module).__name__} has no {request.tower} tower. Name a class with `architecture`.")
    if request.files.file(ADAPTER):
        from peft.tuners.tuners_utils import BaseTunerLayer

        # Transformers has applied an adapter that lies beside its base. Merged, it costs nothing.
        for layer in module.modules():
            if isinstance(layer, BaseTunerLayer):
                layer.merge()
    return module, untrained


def _wrap(module: Any, inputs: Sequence[str], request: ExportRequest, untrained: Sequence[str]) -> Any:
    if request.generates:
        return generative.KvCacheWrapper(module, list(inputs))
    return _PositionalWrapper(module, list(inputs), request, untrained)


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    module, untrained = _load(request)
    return pytorch.runner(_wrap(module, inputs, request, untrained).eval().cpu(), inputs)


def export(request: ExportRequest) -> Exported:
    options = request.options
    module, untrained = _load(request)
    specs = generative.input_specs(module) if request.generates else options.inputs or _input_specs(module, request)
    example, axes = pytorch.example_from_specs(specs)
    generator = torch.Generator().manual_seed(0)
    if "input_ids" in example:
        tokens = module.config.get_text_config().vocab_size
        example["input_ids"] = torch.randint(tokens, example["input_ids"].shape, generator=generator)
    if "attention_mask" in example:
        # With padding in the example, the check covers the mask as well.
        example["attention_mask"][0, slice(2) if request.generates else slice(-3, None)] = 0
    wrapped = _wrap(module, list(example), request, untrained)
    exported = pytorch.convert(pytorch.prepare(wrapped, example, axes, options), request)
    # A waveform of the usual guess's length is shorter than the model's first window.
    accepted = {name: list(tensor.shape) for name, tensor in example.items()} if "input_values" in example else {}
    random = [name for name in untrained if not name.startswith("pooler.") and "masked_spec_embed" not in name]
    warnings = [
        f"the checkpoint lacks {len(random)} weights, such as `{name}`, which are random" for name in random[:1]
    ]
    notes = exported.notes | {"architecture": type(module).__name__}
    return replace(exported, notes=notes, accepted=accepted, warnings=warnings)
