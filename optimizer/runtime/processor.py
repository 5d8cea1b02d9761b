"""All that lies between a raw item and an engine, and between the engine and a result. It is a folder of data.

task.json       `format_version`, the task's name and settings, and under `preprocessing`, its kind and settings
tokenizer.json  for text, with its `tokenizer_config.json`. A task may add files of its own.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self, cast

from optimizer.runtime import InputError, SetupError, digests, suggest
from optimizer.runtime.files import META
from optimizer.runtime.preprocess import Preprocessor
from optimizer.runtime.settings import Settings, setting_types
from optimizer.runtime.tasks import Task, task_named

TASK_FILE = "task.json"
FORMAT_VERSION = 1
# By kind. Only the one that a release names is imported.
_PREPROCESSORS = {
    "arrays": "optimizer.runtime.preprocess:Preprocessor",
    "images": "optimizer.runtime.preprocess.images:ImagePreprocessor",
    "audio": "optimizer.runtime.preprocess.audio:AudioPreprocessor",
    "text": "optimizer.runtime.preprocess.text:TextPreprocessor",
}


def preprocessor_class(kind: str) -> type[Preprocessor]:
    found: type[Preprocessor] = resolve_name(_PREPROCESSORS[kind])
    return found


def _read_settings(kind: type[Settings], stored: Mapping[str, Any], files: Mapping[str, bytes]) -> Any:
    """Return a task or a preprocessor. An unknown setting would change the results, so it is refused."""
    if unknown := sorted(stored.keys() - setting_types(kind).keys()):
        raise ValueError(f"`{unknown[0]}` is not a known setting")
    return kind.from_json(stored, files=files)


@dataclass(frozen=True)
class Processor:
    task: Task
    preprocessor: Preprocessor
    # False if the validation data was arrays, so that no gate has seen `preprocessor` at work.
    raw: bool = True

    def with_prompt(self, name: str) -> Self:
        """Return an embedder's, with the prompt of this name in place of its usual one."""
        if name not in (prompts := getattr(self.task, "prompts", {})):
            way_out = (
                suggest(name, prompts) if prompts else "Give its recipe's task `prompts`, or remove `prompt_name`."
            )
            raise InputError(f"the release has no prompt `{name}`. {way_out}")
        return replace(self, preprocessor=cast("Any", self.preprocessor).with_prefix(prompts[name]))

    def to_json(self) -> dict[str, Any]:
        preprocessing = {"kind": self.preprocessor.kind} | self.preprocessor.to_json()
        return {"name": self.task.name} | self.task.to_json() | {"preprocessing": preprocessing, "raw": self.raw}

    def save(self, folder: Path) -> None:
        stored = json.dumps({"format_version": FORMAT_VERSION} | self.to_json(), indent=1).encode()
        for name, content in {**self.task.files, **self.preprocessor.files_to_save(), TASK_FILE: stored}.items():
            (folder / name).write_bytes(content)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.from_files({path.name: path.read_bytes() for path in digests.files_in(folder)}, folder)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], folder: Path) -> Self:
        """Read what `save` wrote, given each file's content by name. `folder` is for errors."""
        try:
            settings = json.loads(files[TASK_FILE])
            if (version := settings.pop("format_version", 1)) > FORMAT_VERSION:
                raise SetupError(f"{folder / TASK_FILE} has format version {version}. Upgrade optimize to read it.")
            others = {name: content for name, content in files.items() if name not in (TASK_FILE, META)}
            preprocessing, raw = settings.pop("preprocessing"), settings.pop("raw")
            # Earlier releases stored this flag, which changes no result.
            preprocessing.pop("guessed", None)
            task, preprocessor = task_named(settings.pop("name")), preprocessor_class(preprocessing.pop("kind"))
            return cls(_read_settings(task, settings, others), _read_settings(preprocessor, preprocessing, others), raw)
        except (ValueError, KeyError, TypeError, AttributeError, InputError) as error:
            raise InputError(
                f"{folder / TASK_FILE} cannot be used ({' '.join(str(error).split())}). "
                "Install the release's requirements.txt, upgrade optimize, or copy the release again."
            ) from error
