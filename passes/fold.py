"""`fold`: moves the last steps of preprocessing, and the task's decoding, into the engine.

It only decides what is to be added, and `build` adds it last of all. So wherever the entry stands, the other passes
see the model as it was exported: its statistics and profiles hold, and nothing lowers the precision of what is added.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import model_validator

from optimizer.api import Context, Options, Pass, Setting, Uses
from optimizer.data.images import Images
from optimizer.data.pixels import PLAIN, Pixels
from optimizer.errors import InputError
from optimizer.metrics.processor import Processor
from optimizer.metrics.task import task_from
from optimizer.storage.records import Record
from optimizer.tensors import signature
from optimizer.tensors.description import Interface

if TYPE_CHECKING:
    import onnx_ir as ir


class FoldOptions(Options):
    preprocess: bool = True
    """The engine takes uint8 NHWC RGB pixels, already resized, and does the normalisation, layout and colour order."""
    postprocess: bool = False
    """The engine gives final results: a detector's boxes after NMS, or a classifier's probabilities."""
    data: str | None = None
    """The data set whose preprocessing it takes over. The default is the one that `parity` reads."""

    @model_validator(mode="after")
    def _does_something(self) -> FoldOptions:
        if not (self.preprocess or self.postprocess):
            raise ValueError("there is nothing to fold. Set `preprocess` or `postprocess`, or remove this entry.")
        return self


class Fold(Record):
    """The `meta` of a `fold` artifact, whose files are the folded engine's `Processor`."""

    pixels: Pixels | None = None
    # The settings and name of the task whose decoding is appended.
    task: dict[str, Any] | None = None

    def applied(self, model: ir.Model, interface: Interface, *, gpu: bool) -> tuple[ir.Model, Interface]:
        """Changes `model`. Use the one that is returned, which has the interface beside it."""
        from calibration.graphs import graph
        from calibration.rewrites import ends

        model = graph.raise_opset(model, ends.OPSET)
        editor, inputs, folded = ends.Ends(model, fixed_shapes=gpu), interface.signature, []
        if self.pixels:
            inputs = [self.pixels.tensor(inputs[0])]
            editor.take_pixels(inputs[0].shape or (), **dict(self.pixels))
            folded.append("preprocess")
        if self.task:
            task_from(self.task).append_to(editor)
            folded.append("postprocess")
        accepted = {tensor.name: tensor.accepted for tensor in inputs if tensor.accepted}
        return model, Interface(**signature.describe(graph.normalize(model)), accepted=accepted, folded=folded)


def prepare(options: FoldOptions, setting: Setting) -> Uses:
    if "fold" in setting.upstream:
        raise InputError("an earlier entry is `fold` too. Give `preprocess` and `postprocess` in one.")
    name = setting.data_set(options.data or setting.judged_data)
    data = setting.data[name]
    if options.preprocess and not isinstance(data, Images):
        raise InputError(
            f"`preprocess` takes over the preprocessing of an `images` data set, and `{name}` is none. "
            "Give it images, or set `preprocess: false`."
        )
    if options.preprocess and getattr(data, "pixel_range", None):
        raise InputError(
            f"uint8 pixels cannot hold the levels that data.{name}.pixel_range keeps. Set `preprocess: false`."
        )
    return Uses(implied=setting.task_step(name))


def run(options: FoldOptions, context: Context[Any]) -> None:
    processor, fold = context.inputs["task"].processor, Fold()
    task, preparation = processor.task, processor.preparation
    if options.preprocess:
        fold.pixels = Pixels.of(preparation, context.inputs["original"].inputs)
        preparation = preparation.revised(PLAIN)
    if options.postprocess:
        fold.task, task = task.to_json(), task.folded()
    Processor(task, preparation, processor.raw).store(context.output("fold"))
    context.describe("fold", **fold.to_json())


PASS = Pass(FoldOptions, run, takes=("original",), gives=("fold",), prepare=prepare)
