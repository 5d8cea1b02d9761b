"""For `fidelity`: the whole job against the library that the model came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optimizer.core.system import tools
from optimizer.data import DataSet
from optimizer.data.raw import RawDataSet
from optimizer.evaluation.library import BATCHING, Comparison, Findings
from optimizer.evaluation.library.items import choose_items
from optimizer.frameworks import judges
from optimizer.frameworks.stated import PREPROCESSING, RESULTS, Unread
from optimizer.runtime import Feed, InputError, Signature
from optimizer.runtime.engines.runners import FunctionRunner
from optimizer.runtime.generation import GenerationConfig
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.preprocess.text import TextPreprocessor

_ITEMS = 3


@dataclass
class LibraryCheck:
    case: judges.Case
    # One call of the FP32 model, and what that takes.
    call: Callable[[Feed], Feed]
    inputs: Signature
    generation: GenerationConfig | None
    data: DataSet
    data_name: str
    unread: Sequence[Unread]

    def __post_init__(self) -> None:
        ours = self.case.processor.preprocessor
        if isinstance(ours, TextPreprocessor) and self.generation and self.generation.start is None:
            # As in `predict`, no prompt is cut.
            self.case = replace(self.case, processor=replace(self.case.processor, preprocessor=ours.uncut))

    def _compare(self, judge: judges.Judge) -> Findings:
        case = self.case
        processor = replace(judge.processor or case.processor, raw=True)
        predictor = Predictor.of_model(processor, FunctionRunner(self.call), self.inputs, generation=self.generation)
        predictor = predictor.with_options(max_new_tokens=case.new_tokens)
        own = self.data.some_items(_ITEMS) if isinstance(self.data, RawDataSet) else []
        items = choose_items(processor.preprocessor, own, self.data_name, self.inputs)
        return Comparison(judge, predictor, self.inputs, case.stated, case.request.options.tolerance).run(items)

    def _refuse_difference(self, findings: Findings, library: str) -> None:
        if (found := findings.difference) is None:
            return
        keys = ", ".join(f"`{key}`" for key in found.settings)
        ways = {
            PREPROCESSING: f"Check {keys or 'the size and the values of the items'} in data.{self.data_name}.",
            RESULTS: "State the task's settings, or write `task: none` to get the model's own outputs.",
            BATCHING: f"Alone it is right. For text, write `pad: none` in data.{self.data_name}.",
        }
        suspects = [str(each) for each in self.unread if found.stage != PREPROCESSING or each.stage == PREPROCESSING]
        cause = f"These settings are not obeyed: {', '.join(suspects)}. " if suspects else ""
        raise InputError(
            f"the release differs from {library} in its {found.stage}, on {findings.item}: {found.problem}.\n  "
            f"{cause}{ways[found.stage]}"
        )

    def _check_class_names(self, theirs: Sequence[str], library: str) -> None:
        ours = getattr(self.case.processor.task, "labels", ())
        # Transformers' stand-ins give way to the data's names.
        named = theirs and theirs[0] != "LABEL_0" and "labels" not in self.case.task_stated
        if named and len(ours) == len(theirs) and list(ours) != list(theirs):
            raise InputError(f"the release names its classes otherwise than {library}. Give the task `labels`.")

    def run(self) -> dict[str, Any]:
        """Return the manifest's entry, or raise InputError if the library and the release differ."""
        if self.case.processor.preprocessor.kind == "arrays":
            return {"reason": "the release takes arrays"}
        if (library := judges.choose(self.case)) is None:
            return {"reason": "the model comes from no library that prepares its items"}
        if (version := tools.version(library)) is None:
            return {"reason": f"{library} is not installed"}
        try:
            judge = judges.load(library, self.case)
        except Exception as error:
            print(f"{library} cannot load the model: {error!r}")
            return {"reason": f"{library} cannot load the model's files ({type(error).__name__})"}
        findings = self._compare(judge)
        self._refuse_difference(findings, library)
        self._check_class_names(judge.labels, library)
        if not (stages := {stage: count for stage, count in findings.same.items() if count}):
            return {"reason": f"{library} fails on the items ({findings.failure})"}
        return {"judge": library, "version": version, "stages": stages}
