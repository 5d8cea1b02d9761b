"""`shapes`: min/opt/max profiles, written or inferred from the data; or fixed shapes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, PositiveInt, model_validator

from optimizer.api import Context, ModelDescription, Names, Options, Pass, Setting, Traits, Uses
from optimizer.backends.layers import opt_shapes
from optimizer.core.tensors import profiles
from optimizer.core.tensors.generation_setup import generation_profile
from optimizer.core.tensors.profiles import WrittenProfile
from optimizer.data import DataSet
from optimizer.data.audio import Audio
from optimizer.data.beir import Beir
from optimizer.data.text import Text
from optimizer.runtime import InputError, Signature, np
from optimizer.runtime.generation import GenerationConfig
from optimizer.runtime.preprocess import token_mask
from optimizer.runtime.preprocess.audio import AudioPreprocessor
from optimizer.runtime.preprocess.text import LONGEST, TextPreprocessor
from optimizer.runtime.profiles import Profile, contains_sizes, narrow_inputs, sizes_outside
from optimizer.runtime.speech.windows import Window
from optimizer.runtime.tensors import tensors_from_json

_MOST_VALUES, _GPU_WINDOWS = 2**21, 4


class ShapesOptions(Options):
    profiles: Annotated[
        tuple[WrittenProfile, ...],
        BeforeValidator(
            lambda v: v if isinstance(v, list) else [v], json_schema_input_type=list[WrittenProfile] | WrittenProfile
        ),
    ] = ()
    """Each maps inputs to `{min, opt, max}`. trtexec's `x:1x3x224x224` is understood. The default spans the data,
    with larger batches beside it where raw items run on GPUs."""
    fix: WrittenProfile | None = None
    """One shape for each dynamic input, written into the model."""
    data: Names = ()
    """The data sets to infer from. The default is all of them."""
    batch_size: PositiveInt | None = None
    """The `opt` batch of the inferred profile. The default is the data's."""

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if sum(map(bool, (self.profiles, self.fix, self.data))) > 1:
            raise ValueError("give only one of `profiles`, `fix` and `data`.")
        if self.batch_size and (self.profiles or self.fix):
            raise ValueError("`batch_size` is for an inferred profile. Write the batch into the shapes.")
        if any(span.min != span.max for span in (self.fix or {}).values()):
            raise ValueError("`fix` takes one shape for each input. Put a range under `profiles`.")
        return self

    def written_profiles(self, inputs: Signature, generating: GenerationConfig | None) -> list[Profile]:
        if generating and self.fix:
            raise InputError("a cache grows, so the shapes of a model that generates cannot be fixed. Use `profiles`.")
        if generating:
            # The shapes of the cache and the positions follow from the others.
            named = ([t for t in inputs if t.name in profile] for profile in self.profiles)
            pairs = zip(self.profiles, named, strict=True)
            spans = (profiles.resolve(profile, own or inputs, "profiles") for profile, own in pairs)
            return [generation_profile(profile, inputs, generating, None) for profile in spans]
        if self.fix:
            return [profiles.resolve(self.fix, inputs, "fix")]
        return [profiles.resolve(profile, inputs, f"profiles[{n}]") for n, profile in enumerate(self.profiles)]


def traits(options: ShapesOptions) -> Traits:
    return Traits(reads_tensors=bool(options.fix), sets_shapes=bool(options.fix or options.profiles))


def prepare(options: ShapesOptions, setting: Setting) -> Uses:
    names = () if options.profiles or options.fix else options.data or setting.data
    data = {str(number): setting.data_set(name) for number, name in enumerate(names)}
    sets = [setting.data[name] for name in data.values()]
    free = sets and not options.batch_size and all(each.raw and not each.fixed_batches for each in sets)
    backends = [target.definition for target in setting.targets]
    throughput, wide = bool(free) and all(b.gpu for b in backends), not any(b.reserves_memory for b in backends)
    return Uses(data=data, facts={"throughput": throughput, "wide": wide})


def check(options: ShapesOptions, model: Mapping[str, Any], data: Mapping[str, DataSet]) -> None:
    inputs = tensors_from_json(model["inputs"])
    batch = inputs[0].shape[0] if inputs and inputs[0].shape else None
    if options.batch_size and isinstance(batch, int) and batch != options.batch_size:
        raise InputError(f"the input {inputs[0]} takes no batch of {options.batch_size}. Remove `batch_size`.")
    if not (written := options.written_profiles(inputs, ModelDescription.model_validate(model).generation)):
        return
    for name, data_set in data.items():
        # Batches are padded as needed, and split unless the recipe chose their size and an engine will run them.
        strict = data_set.fixed_batches and not options.fix and name not in ("calibration", "tuning")
        narrowed = narrow_inputs(inputs, written) if data_set.adapts else inputs
        for number, measured in enumerate(data_set.batch_shapes(narrowed)):
            fitting = [p for p in written if contains_sizes(p, measured, any_batch=True)]
            if not any(not strict or all(measured[n][:1] <= s["max"][:1] for n, s in p.items()) for p in fitting):
                problem = sizes_outside(measured, written)
                raise InputError(f"in batch {number} of data.{name}, {problem}. Widen a profile, or change the data.")


def _give_fixed_model(fixed: list[Profile], context: Context) -> None:
    import onnx_ir as ir

    model = context.load_model()
    shapes = opt_shapes(fixed)
    sizes: dict[Any, int] = {}
    for value in (value for value in model.graph.inputs if value.name in shapes):
        shape = shapes[value.name or ""]
        dims = zip(value.shape or (), shape, strict=False)
        sizes |= {dim.value: size for dim, size in dims if not isinstance(dim, int) and dim.value}
        value.shape = ir.Shape(shape)
    for value in (value for node in model.graph for value in node.outputs if value.shape is not None):
        value.shape = ir.Shape([d if isinstance(d, int) else sizes.get(d.value, d) for d in value.shape or ()])
    context.give_model(model, example=shapes if len(shapes) == len(context.inputs["model"].inputs) else {}, accepted={})


def _span_texts(profile: Profile, model: ModelDescription, sets: Sequence[Text | Beir]) -> None:
    """Widen the lengths in place: from the shortest text, since `predict` sorts them, to where texts are cut."""
    preprocessors = [cast("TextPreprocessor", data.build_preprocessor()) for data in sets]
    if any(each.pad != "longest" for each in preprocessors):
        return
    masks = (m for data in sets for batch in data.batches(model.signature) for m in token_mask(batch.feed).values())
    shortest = min((max(int(mask.sum(axis=1).min()), 1) for mask in masks), default=None)
    # The gates run the longest batch, which must not take the memory of a long context, or of a vocabulary's logits.
    longest = min(*(each.max_length or 0 for each in preprocessors), LONGEST)
    longest *= profiles.values_per_sample(model.outputs, longest) <= _MOST_VALUES
    for span in (profile[t.name] for t in model.inputs if t.shape and isinstance(t.shape[-1], str)):
        span["min"][-1], span["max"][-1] = shortest or span["min"][-1], max(span["max"][-1], longest)


def _span_windows(profile: Profile, inputs: Signature, data: Audio, batch: int) -> None:
    """Widen the shapes in place, to a batch of the windows that a long recording is heard in."""
    preprocessor = cast("AudioPreprocessor", data.build_preprocessor())
    if not preprocessor.split:
        return
    window = Window(np.zeros(preprocessor.window_length(inputs), np.float32), preprocessor.sampling_rate)
    for name, array in preprocessor.collate([preprocessor.encode(window, inputs)] * batch, inputs).feed.items():
        tensor = next(tensor for tensor in inputs if tensor.name == name)
        if name in profile and tensor.shape:
            axes = zip(tensor.shape, profile[name]["max"], array.shape, strict=True)
            profile[name]["max"] = [seen if isinstance(size, int) else max(seen, own) for size, seen, own in axes]


def run(options: ShapesOptions, context: Context) -> None:
    inputs = context.inputs["model"].inputs
    generating = context.inputs["model"].model.generation
    found = options.written_profiles(inputs, generating)
    measured = (shapes for data in context.data.values() for shapes in data.spanned_shapes(inputs))
    if generating and not found:
        seen, batch = profiles.infer(measured, inputs), options.batch_size or 1
        found = [generation_profile(seen, inputs, generating, batch, wide=context.facts["wide"])]
    if not found and any(tensor.dynamic or profiles.may_be_shape_tensor(tensor) for tensor in inputs):
        found = [profiles.infer(measured, inputs, options.batch_size)]
        texts = [data for data in context.data.values() if isinstance(data, Text | Beir)]
        if text := len(texts) == len(context.data):
            _span_texts(found[0], context.inputs["model"].model, texts)
        if clips := [data for data in context.data.values() if isinstance(data, Audio)]:
            _span_windows(found[0], inputs, clips[0], _GPU_WINDOWS if context.facts["throughput"] else 1)
        elif context.facts["throughput"]:
            found += profiles.for_throughput(found[0], inputs, context.inputs["model"].model.outputs, text=text)
    context.describe("profiles", profiles=found)
    context.notes["profiles"] = found
    context.give_fp32()
    if options.fix:
        _give_fixed_model(found, context)
    else:
        context.unchanged["model"] = "model"


PASS = Pass(
    ShapesOptions,
    run,
    takes=("model", "fp32"),
    gives=("profiles", "model", "fp32"),
    traits=traits,
    prepare=prepare,
    unkeyed=("data",),
    check=check,
    keeps_statistics=True,
)
