"""`fold`: moves the last steps of preprocessing, and the task's decoding, into the engine.

It only decides what is to be added, and `build` adds it last of all. So wherever the entry stands, the other passes
see the model as it was exported: its statistics and profiles hold, and nothing lowers the precision of what is added.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import model_validator

from optimizer.api import Context, Options, Pass, Setting, Uses
from optimizer.core.storage.records import Record
from optimizer.core.tensors.description import Interface, describe_model
from optimizer.data.images import Images
from optimizer.folding.heads import head_of
from optimizer.folding.pixels import PLAIN_PIXELS, Pixels, obstacle
from optimizer.runtime import InputError
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.processor import Processor
from optimizer.runtime.tasks import task_named

if TYPE_CHECKING:
    import onnx_ir as ir


class FoldOptions(Options):
    preprocess: bool | Literal["auto"] = True
    """The engine takes uint8 NHWC RGB pixels, already resized, and does the normalisation, layout and colour order.
    `auto` does so where it can."""
    postprocess: bool | Literal["auto"] = False
    """The engine gives final results: boxes after NMS, a classifier's probabilities, or a pooled vector."""
    data: str | None = None
    """The data set whose preprocessing it takes over. The default is the one that `parity` reads."""

    @model_validator(mode="after")
    def _check_not_empty(self) -> FoldOptions:
        if not (self.preprocess or self.postprocess):
            raise ValueError("there is nothing to fold. Set `preprocess` or `postprocess`, or remove this entry.")
        return self


class Fold(Record):
    """The `meta` of a `fold` artifact, whose files are the folded engine's `Processor`."""

    pixels: Pixels | None = None
    # The settings and name of the task whose decoding is appended.
    task: dict[str, Any] | None = None

    def apply(self, model: ir.Model, interface: Interface, *, gpu: bool) -> tuple[ir.Model, Interface]:
        """Return the folded model, which replaces `model`, and its interface."""
        from calibration.graphs import graph
        from calibration.rewrites import graph_io

        model = graph.raise_opset(model, graph_io.OPSET)
        editor, inputs, folded = graph_io.GraphIOEditor(model, fixed_shapes=gpu), interface.signature, []
        if self.pixels:
            inputs = [self.pixels.tensor(inputs[0])]
            editor.take_pixels(inputs[0].shape or (), **dict(self.pixels))
            folded.append("preprocess")
        if self.task:
            head_of(task_named(self.task["name"]).from_json(self.task)).append_to(editor)
            folded.append("postprocess")
        accepted = {tensor.name: tensor.accepted for tensor in inputs if tensor.accepted}
        return model, Interface(**describe_model(graph.normalize(model)), accepted=accepted, folded=folded)


def prepare(options: FoldOptions, setting: Setting) -> Uses:
    if "fold" in setting.upstream:
        raise InputError("an earlier entry is `fold` too. Give `preprocess` and `postprocess` in one.")
    name = setting.data_set(options.data or setting.judged_data)
    data = setting.data[name]
    if options.preprocess is True and not isinstance(data, Images):
        raise InputError(
            f"`preprocess` takes over the preprocessing of an `images` data set, and `{name}` is none. "
            "Give it images, or set `preprocess: false`."
        )
    if options.preprocess is True and isinstance(data, Images) and (problem := obstacle(data.preprocessing.build())):
        raise InputError(f"data.{name} {problem}. Set `preprocess: false`.")
    return Uses(implied=setting.task_step(name))


def run(options: FoldOptions, context: Context[Any]) -> None:
    processor, fold = context.inputs["task"].processor, Fold()
    task, preprocessor = processor.task, processor.preprocessor
    inputs = context.inputs["original"].inputs
    possible = isinstance(preprocessor, ImagePreprocessor) and len(inputs) == 1 and not obstacle(preprocessor)
    if options.preprocess is True or (options.preprocess and possible):
        fold.pixels = Pixels.of(preprocessor, inputs)
        preprocessor = replace(preprocessor, **PLAIN_PIXELS)
    if options.postprocess:
        with suppress(*[InputError] * (options.postprocess == "auto")):
            fold.task, task = {"name": task.name} | task.to_json(), head_of(task).folded_task()
    Processor(task, preprocessor, processor.raw).save(context.output("fold"))
    context.describe("fold", **fold.to_json())


PASS = Pass(FoldOptions, run, takes=("original",), gives=("fold",), prepare=prepare, unkeyed=("data",))
