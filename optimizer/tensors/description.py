"""What is recorded of a model beside its graph. It is the `meta` of a `model` artifact."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from optimizer.storage.records import Record
from optimizer.tensors.arrays import Feed
from optimizer.tensors.feeds import rebatch, run_fitted
from optimizer.tensors.generation import Generation, prompt_inputs
from optimizer.tensors.profiles import Profile
from optimizer.tensors.signature import Tensor

if TYPE_CHECKING:
    from calibration.graphs.session import Session
    from optimizer.tensors.decoding import Decoder


SPARSE, CHANNELS = "2:4", "channels"


class Interface(Record):
    """What a model, and any engine made of it, takes and gives. It says nothing of how many graphs lie behind it."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    # Input shapes that the model is known to accept, where it refuses the usual guess.
    accepted: dict[str, list[int]] = {}
    # What `fold` has moved into it, so that it takes plain pixels or gives final results, unlike the exported model.
    folded: list[Literal["preprocess", "postprocess"]] = []
    generation: Generation | None = None

    @property
    def signature(self) -> list[Tensor]:
        """The inputs, each with its accepted shape."""
        pixels = "preprocess" in self.folded
        return [replace(tensor, accepted=self.accepted.get(tensor.name), pixels=pixels) for tensor in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [tensor.name for tensor in self.outputs]

    def calling(self, session: Session) -> Callable[[Feed], Feed]:
        """One call of the model in `session`. An encoder runs once for a text, and not for each token."""
        if self.generation is None or self.generation.start is None:
            return session.run
        from calibration.graphs.stages import Stages

        return Stages(session, [tensor.name for tensor in prompt_inputs(self.inputs)]).run

    def decoder(self, run: Callable[[Feed], Feed], profiles: Sequence[Profile] = ()) -> Decoder:
        """For a model that generates. `run` is one call of it."""
        from optimizer.tensors.decoding import Decoder

        assert self.generation is not None
        return Decoder(run, self.signature, self.generation, profiles)

    def judged(self, run: Callable[[Feed], Feed], profiles: Sequence[Profile] = ()) -> Callable[[Feed], Feed]:
        """From a batch of any size to what gates compare: its outputs, or `Decoder.observe`'s."""
        call = self.decoder(run, profiles).observe if self.generation else run
        inputs = self.signature
        return lambda feed: run_fitted(call, feed, inputs, profiles)

    def as_seen(self, feeds: Iterable[Feed], open_model: Callable[[], Session]) -> Iterable[Feed]:
        """`feeds` in batches that the model takes, and for a decoder after an encoder, with the text that it writes."""
        fitted = (part for feed in feeds for part, _ in rebatch(feed, self.signature))
        if self.generation is None or self.generation.start is None:
            return fitted
        return map(self.decoder(self.calling(open_model())).continued, fitted)


class ModelDescription(Interface):
    # The input shapes that the export was checked at.
    example: dict[str, list[int]] = {}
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
