"""`hf://org/name`, or a folder in the same layout: a Transformers model, with the head that its config names."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from optimizer.frameworks import Exported, ExportRequest, InputSpec, ModelSource, SourceRunner, generative, pytorch
from optimizer.runtime import Array, Feed, InputError, suggest

_TOKENS = InputSpec(shape=("batch", "sequence"), dtype="int64", example=(2, 16))
_WAVEFORM = InputSpec(shape=("batch", "samples"), example=(2, 16000))


class _PositionalWrapper(torch.nn.Module):  # type: ignore[misc]
    """Gives a Transformers model the positional inputs and the dict of tensors that the exporter needs."""

    def __init__(self, wrapped: Any, inputs: list[str], outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.wrapped = wrapped
        self.inputs = inputs
        self.outputs = outputs

    def forward(self, *tensors: Any) -> dict[str, Any]:
        result = self.wrapped(**dict(zip(self.inputs, tensors, strict=True)))
        found = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
        if missing := [name for name in self.outputs if name not in found]:
            raise InputError(f"there is no output `{missing[0]}`. {suggest(missing[0], found)}")
        # Beside a task's head, hidden states are a by-product that an engine should not have to write.
        kept = [name for name in found if "hidden_state" not in name] if "logits" in found else found
        return {name: found[name] for name in self.outputs or kept}


def _audio_inputs(source: ModelSource) -> dict[str, InputSpec]:
    """Return an audio model's inputs. One trained without a mask gets none: it expects padding with silence."""
    import transformers

    where = str(source.path or source.name)
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(where, revision=source.revision)
    except OSError:
        extractor = None
    if getattr(extractor, "return_attention_mask", False):
        return {"input_values": _WAVEFORM, "attention_mask": _WAVEFORM.model_copy(update={"dtype": "int64"})}
    return {"input_values": _WAVEFORM}


def _input_specs(module: Any, request: ExportRequest) -> dict[str, InputSpec]:
    """Return the inputs to export with, for an image, audio or text model."""
    config = module.config
    accepted = inspect.signature(module.forward).parameters
    if module.main_input_name == "pixel_values":
        channels = getattr(config, "num_channels", 3)
        if isinstance(request.resize, int) and request.crop is None:
            spec = InputSpec(shape=("batch", channels, "height", "width"), example=(2, channels, 256, 320))
            return {"pixel_values": spec}
        size: Any = request.crop or request.resize or getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return {"pixel_values": InputSpec(shape=("batch", channels, *sides))}
    if module.main_input_name == "input_values":
        return _audio_inputs(request.source)
    if module.main_input_name != "input_ids":
        raise InputError(f"the model takes `{module.main_input_name}`. Describe it with `export: {{inputs: ...}}`.")
    specs = {"input_ids": _TOKENS, "attention_mask": _TOKENS}
    if "token_type_ids" in accepted and getattr(config, "type_vocab_size", 0) > 1:
        specs["token_type_ids"] = _TOKENS
    # An encoder-decoder with a classifying head makes its decoder's input itself.
    if "decoder_input_ids" in accepted and not type(module).__name__.endswith(("Classification", "QuestionAnswering")):
        specs["decoder_input_ids"] = InputSpec(shape=("batch", "target"), dtype="int64", example=(2, 8))
    return specs


def _load_pretrained(request: ExportRequest) -> tuple[Any, str]:
    """Return the model, and the name of the class that loaded it."""
    pytorch.tolerate_torchvision()
    import transformers

    # Weights that the checkpoint lacks are drawn at random, and must be the same each time that it is loaded.
    torch.manual_seed(0)
    source, options = request.source, request.options
    where = str(source.path or source.name)
    try:
        config = transformers.AutoConfig.from_pretrained(where, revision=source.revision)
        architecture = options.architecture or (config.architectures or ["AutoModel"])[0]
        if not hasattr(transformers, architecture):
            raise InputError(f"Transformers has no class `{architecture}`. Name one: `export: {{architecture: ...}}`.")
        # Eager attention exports as the plain MatMul and Softmax that runtimes fuse.
        settings = {"attn_implementation": "eager", "dtype": torch.float32, "revision": source.revision} | options.args
        settings.pop("use_cache", None)
        module = getattr(transformers, architecture).from_pretrained(where, **settings)
    except (OSError, ValueError) as error:
        raise InputError(f"Transformers cannot load {where}: {error}") from error
    module.config.use_cache = request.generates
    return module, architecture


class GeneratingRunner:
    def __init__(self, module: Any, inputs: Sequence[str]) -> None:
        self._run = pytorch.runner(generative.KvCacheWrapper(module, list(inputs)).eval().cpu(), inputs)
        self.continuation = partial(generative.generate_greedily, module)

    def __call__(self, feed: Feed) -> list[Array]:
        return self._run(feed)


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    module, _ = _load_pretrained(request)
    if request.generates:
        return GeneratingRunner(module, inputs)
    return pytorch.runner(_PositionalWrapper(module, list(inputs), request.options.outputs).eval().cpu(), inputs)


def export(request: ExportRequest) -> Exported:
    options = request.options
    module, architecture = _load_pretrained(request)
    specs = generative.input_specs(module) if request.generates else options.inputs or _input_specs(module, request)
    example, axes = pytorch.example_from_specs(specs)
    generator = torch.Generator().manual_seed(0)
    if "input_ids" in example:
        example["input_ids"] = torch.randint(module.config.vocab_size, example["input_ids"].shape, generator=generator)
    if "attention_mask" in example:
        # With padding in the example, the check covers the mask as well.
        example["attention_mask"][0, slice(2) if request.generates else slice(-3, None)] = 0
    names = list(example)
    wrapped = (
        generative.KvCacheWrapper(module, names)
        if request.generates
        else _PositionalWrapper(module, names, options.outputs)
    )
    exported = pytorch.convert(pytorch.prepare(wrapped, example, axes, options), request)
    # A waveform of the usual guess's length is shorter than the model's first window.
    accepted = {name: list(tensor.shape) for name, tensor in example.items()} if "input_values" in example else {}
    return replace(exported, notes=exported.notes | {"architecture": architecture}, accepted=accepted)
