"""What is recorded of a model beside its graph. It is the `meta` of a `model` artifact."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import field_serializer

from optimizer.core.storage.records import Record
from optimizer.core.tensors.regrouping import by_length
from optimizer.core.tensors.scoring_decoder import ScoringDecoder
from optimizer.runtime import Feed, InputError, Tensor
from optimizer.runtime.batching import rebatch, run_batched
from optimizer.runtime.engines import Runner
from optimizer.runtime.engines.runners import FunctionRunner
from optimizer.runtime.generation import GenerationConfig, prompt_inputs
from optimizer.runtime.profiles import Profile
from optimizer.runtime.tensors import with_hints

if TYPE_CHECKING:
    import onnx_ir as ir

    from calibration.graphs.session import Session


SPARSE, CHANNELS = "2:4", "channels"


class Interface(Record):
    """What a model, and any engine made of it, takes and gives. It says nothing of how many graphs lie behind it."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    # Input shapes that the model is known to accept, where it refuses the usual guess.
    accepted: dict[str, list[int]] = {}
    # What `fold` has moved into it, so that it takes plain pixels or gives final results, unlike the exported model.
    folded: list[Literal["preprocess", "postprocess"]] = []
    generation: GenerationConfig | None = None

    @field_serializer("generation")
    def _stored_generation(self, config: GenerationConfig | None) -> dict[str, Any] | None:
        """A decoder with no encoder stores no `start` or `forced`."""
        absent = ("start", "forced") if config and config.start is None else ()
        return {key: value for key, value in config.to_json().items() if key not in absent} if config else None

    @property
    def signature(self) -> list[Tensor]:
        """The inputs, each with its accepted shape."""
        return with_hints(self.inputs, self.accepted, self.folded)

    @property
    def output_names(self) -> list[str]:
        return [tensor.name for tensor in self.outputs]

    def model_runner(self, session: Session) -> Callable[[Feed], Feed]:
        """Return a function that calls the model in `session`. An encoder runs once for each text."""
        if self.generation is None or self.generation.start is None:
            return session.run
        from calibration.graphs.stages import StagedSession

        return StagedSession(session, [tensor.name for tensor in prompt_inputs(self.inputs)]).run

    def decoder(self, model: Runner | Callable[[Feed], Feed], profiles: Sequence[Profile] = ()) -> ScoringDecoder:
        """Return the decoder of a model that generates, given its runner or one call of it."""
        assert self.generation is not None
        runner = model if isinstance(model, Runner) else FunctionRunner(model)
        return ScoringDecoder(runner, self.signature, self.generation, profiles)

    def batched_runner(
        self, model: Runner | Callable[[Feed], Feed], profiles: Sequence[Profile] = ()
    ) -> Callable[[Feed], Feed]:
        """Return a function from a batch of any size to its outputs, or to `ScoringDecoder.observe`'s."""
        run = model.run if isinstance(model, Runner) else model
        call, inputs = self.decoder(model, profiles).observe if self.generation else run, self.signature
        return lambda feed: run_batched(call, feed, inputs, profiles)

    def calibration_feeds(self, feeds: Iterable[Feed], open_model: Callable[[], Session]) -> Iterable[Feed]:
        """Return `feeds` in batches that the model takes. After an encoder, the decoder gets its own text."""
        fitted = (part for feed in feeds for part, _ in rebatch(feed, self.signature))
        if self.generation is None:
            return fitted
        if self.generation.start is None:
            return by_length(fitted, self.signature)
        return map(self.decoder(self.model_runner(open_model())).with_generated_text, fitted)


class ModelDescription(Interface):
    # The input shapes that the export was checked at.
    example: dict[str, list[int]] = {}
    # The keys of its generation settings that are not obeyed.
    unread: list[dict[str, str]] = []
    # The precision that a pass has lowered it to.
    precision: str | None = None
    # How it was last pruned.
    pruned: str | None = None
    # It is PyTorch's program alone, and its graph is one node that stands for that. This says why.
    opaque: str | None = None
    # Why each node that was not lowered was not.
    reasons: dict[str, str] = {}
    # Where the data decides how much each compute node does: its multiplications on real samples.
    costs: dict[str, int] = {}


def describe_model(model: ir.Model) -> dict[str, list[dict[str, Any]]]:
    """Return the `inputs` and `outputs` of a model, as they stand in a manifest."""
    import onnx_ir as ir

    def tensor(value: ir.Value) -> dict[str, Any]:
        if not isinstance(value.type, ir.TensorType) or value.dtype is None:
            raise InputError(
                f"the model's `{value.name}` is not a tensor of a known type, so engines cannot be compared on it. "
                "Export the model with plain tensors as inputs and outputs."
            )
        sizes = None if value.shape is None else [d if isinstance(d, int) else d.value or "?" for d in value.shape]
        shape = None if sizes is None else tuple("?" if isinstance(d, int) and d < 0 else d for d in sizes)
        return Tensor(value.name or "", value.dtype.numpy().name, shape).to_json()

    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return {"inputs": list(map(tensor, inputs)), "outputs": list(map(tensor, model.graph.outputs))}
