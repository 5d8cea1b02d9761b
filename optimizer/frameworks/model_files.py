"""The files that come with a model. `stated` has what they mean."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from optimizer.core.options import usercode
from optimizer.frameworks import hub
from optimizer.runtime import InputError
from optimizer.runtime.files import read_text

ADAPTER, MODULES = "adapter_config.json", "modules.json"
_POSITIONS = ("max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class ModelFiles:
    """The files beside a model, or in its repository on the hub. Nothing is read until it is asked for."""

    reference: str
    folder: Path
    # The local files that were asked for, whether or not they are there.
    looked_for: set[Path] = field(default_factory=set, compare=False)

    @cached_property
    def repository(self) -> hub.Repository | None:
        return hub.repository(self.reference)

    @cached_property
    def modules(self) -> list[tuple[str, str]]:
        """The class and the folder of each module of a Sentence Transformers model, in order."""
        path = self._own_file(MODULES)
        try:
            return [(m["type"].rpartition(".")[2], m["path"]) for m in json.loads(read_text(path))] if path else []
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} cannot be read ({error!r}). Copy it again.") from error

    @cached_property
    def subfolder(self) -> str:
        """Where the encoder's files are, if Sentence Transformers has put them in a folder of their own."""
        return self.modules[0][1].strip("./") if self.modules else ""

    @cached_property
    def base(self) -> ModelFiles | None:
        """The model that a PEFT adapter is for, unless that lies beside it."""
        if self._own_file("config.json") or (path := self._own_file(ADAPTER)) is None:
            return None
        config = read_settings(path)
        named = str(config.get("base_model_name_or_path") or "")
        for local in (self.folder / named, path.parent / named):
            if named and local.is_dir():
                return ModelFiles(str(local), self.folder, self.looked_for)
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", named):
            raise InputError(f"{path}: the adapter's base `{named}` is not here. Correct `base_model_name_or_path`.")
        revision = f"@{config['revision']}" if config.get("revision") else ""
        return ModelFiles(hub.pin_reference(f"hf://{named}{revision}"), self.folder, self.looked_for)

    @property
    def location(self) -> dict[str, Any]:
        """The arguments with which `from_pretrained` finds it."""
        found = self.repository
        where = found.name if found else str(self.folder / Path(self.reference).expanduser())
        return {
            "pretrained_model_name_or_path": where,
            "revision": found and found.revision,
            "subfolder": self.subfolder,
        }

    def holder(self, *names: str) -> ModelFiles:
        """Return an adapter's base if the adapter has none of these files, and else itself."""
        return self.base if self.base and not any(map(self._own_file, names)) else self

    def has(self, name: str) -> bool:
        if self.repository is None or self.subfolder or self.base:
            return self.file(name) is not None
        return self.repository.has(name)

    def file(self, name: str) -> Path | None:
        inner = self._own_file(f"{self.subfolder}/{name}") if self.subfolder else None
        return inner or self._own_file(name) or (self.base.file(name) if self.base else None)

    def _own_file(self, name: str) -> Path | None:
        if self.repository is not None:
            return self.repository.download(name)
        path = self.folder / Path(usercode.split(self.reference, "")[0]).expanduser()
        if name == "tokenizer.json" and path.suffix == ".json" and path.is_file():
            return path
        # Beside a lone file, a config.json may be anyone's. Paddle's graph is the exception, being half of a model.
        if path.is_file() and path.suffix not in (".pdmodel", ".pdiparams", ".json"):
            return None
        found = (path if path.is_dir() else path.parent) / name
        self.looked_for.add(found)
        return found if path.exists() and found.is_file() else None

    def settings(self, name: str) -> dict[str, Any]:
        """Return the JSON or YAML file of this name as a dict, which is empty if there is no such file."""
        return read_settings(path) if (path := self.file(name)) else {}

    def positions(self) -> int | None:
        """Return how many tokens its config says that it holds."""
        config = self.settings("config.json")
        config |= config.get("text_config") or {}
        return next((config[key] for key in _POSITIONS if isinstance(config.get(key), int) and config[key] > 0), None)

    def classes(self) -> tuple[str, ...]:
        if not (names := self.settings("config.json").get("id2label")):
            ranking = (self.settings("inference.yml").get("PostProcess") or {}).get("Topk") or {}
            return tuple(map(str, ranking.get("label_list") or ()))
        return tuple(str(names.get(str(number), number)) for number in range(len(names)))


def read_settings(path: Path) -> dict[str, Any]:
    try:
        text = read_text(path)
        found = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({' '.join(str(error).split())}). Copy it again.") from error
    return found if isinstance(found, dict) else {}
