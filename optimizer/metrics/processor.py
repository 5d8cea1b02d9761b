"""All that lies between a raw item and an engine, and between the engine and a result. It is a folder of data.

task.json       the task's name and settings, and under `preprocessing`, the preparation's kind and settings
tokenizer.json  for text, with its `tokenizer_config.json`
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimizer.data import PREPARATIONS, Preparation
from optimizer.errors import InputError
from optimizer.metrics.task import Task, task_from

FILE = "task.json"


@dataclass(frozen=True)
class Processor:
    task: Task
    preparation: Preparation
    # False if the validation data was arrays, so that no gate has seen `preparation` at work.
    raw: bool = True

    def store(self, folder: Path) -> dict[str, Any]:
        """Returns what `task.json` holds."""
        preprocessing = {"kind": self.preparation.kind} | self.preparation.store(folder)
        stored = self.task.store(folder) | {"preprocessing": preprocessing, "raw": self.raw}
        (folder / FILE).write_text(json.dumps(stored, indent=1), encoding="utf-8")
        return stored

    @classmethod
    def restored(cls, folder: Path) -> Processor:
        try:
            settings = json.loads((folder / FILE).read_bytes())
            preprocessing, raw = settings.pop("preprocessing"), settings.pop("raw")
            preparation = PREPARATIONS[preprocessing.pop("kind")].restored(preprocessing, folder)
            return cls(task_from(settings).restored(folder), preparation, raw)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, InputError) as error:
            raise InputError(
                f"{folder / FILE} cannot be used ({' '.join(str(error).split())}). "
                "Upgrade optimize, install the package that has its task, or copy the release again."
            ) from error
