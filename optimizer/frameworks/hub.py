"""Pins a model on the Hugging Face Hub to a commit, so that the key follows its content and not its name."""

import re
from dataclasses import dataclass
from pathlib import Path

from optimizer.core.system import tools
from optimizer.runtime import InputError, SetupError, suggest

SCHEMES = ("hf", "timm")
_CONFIG = "config.json"
_REFUSED = (401, 403)
# The files that a commit is known to lack. The client remembers those only after a 404, and a mirror may answer 403.
_absent: set[tuple[str, str | None, str]] = set()


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None

    @property
    def pinned(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.revision or ""))

    def _cached(self, file: str) -> Path | bool:
        """Return the downloaded file, False if the Hub is known to lack it, or True if only the Hub can say."""
        from huggingface_hub import try_to_load_from_cache

        if (self.name, self.revision, file) in _absent:
            return False
        known = try_to_load_from_cache(self.name, file, revision=self.revision) if self.pinned else None
        return Path(known) if isinstance(known, str) else known is None

    def has(self, file: str) -> bool:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if (known := self._cached(file)) is not True or _offline():
            return isinstance(known, Path)
        try:
            get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.revision))
        except Exception as error:
            self._require_access(error)
            if _status(error) in (403, 404):
                self._note_absent(file)
                return False
            raise self._unreachable(file) from error
        return True

    def _note_absent(self, file: str) -> None:
        if self.pinned:
            _absent.add((self.name, self.revision, file))

    def _unreachable(self, file: str) -> SetupError:
        return SetupError(
            f"the Hugging Face Hub cannot be reached for {self.name}, and {file} is not cached. "
            "Connect, name a local folder, or set HF_HUB_OFFLINE=1 to use only what is cached."
        )

    def _require_access(self, error: BaseException) -> None:
        """Raise if a token is needed. A mirror may refuse a file that it lacks, so the config must be refused too."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        gated = any(isinstance(cause, errors.GatedRepoError) for cause in (error, error.__cause__))
        if not gated and self.pinned and _status(error) in _REFUSED:
            try:
                get_hf_file_metadata(hf_hub_url(self.name, _CONFIG, revision=self.revision))
            except errors.HfHubHTTPError as again:
                gated = _status(again) in _REFUSED
        if gated:
            raise InputError(
                f"{self.name} is gated or private, and needs a token. Accept its terms on the Hugging Face Hub, "
                "and set HF_TOKEN to a token of that account."
            ) from error

    def download(self, file: str) -> Path | None:
        """Return the local copy of `file`, or None if the repository has no such file."""
        from huggingface_hub import errors, hf_hub_download

        if (known := self._cached(file)) is not True:
            return known or None
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except (errors.HfHubHTTPError, errors.EntryNotFoundError, ValueError) as error:
            self._require_access(error)
            status, optional = _status(error), self.pinned or file != _CONFIG
            if isinstance(error, errors.RemoteEntryNotFoundError) or (optional and status in (403, 404)):
                self._note_absent(file)
                return None
            if isinstance(error, errors.LocalEntryNotFoundError) and status not in (*_REFUSED, 404):
                # Offline, what was never downloaded is taken to be absent.
                if _offline() and optional:
                    return None
                raise self._unreachable(file) from error
            cause = f"status {status}" if status else str(error).strip().split("\n")[0]
            problem = f"the Hugging Face Hub does not give {self.name} ({cause})"
            raise InputError(f"{problem}. Check the name, or set HF_TOKEN to a token.") from error


def _status(error: BaseException) -> int | None:
    answers = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((answer.status_code for answer in answers if answer is not None), None)


def _timm_repository(name: str) -> str:
    """Return the repository of a timm model. Only timm itself can complete a name without a weights tag."""
    if "/" in name or "." in name:
        return name if "/" in name else f"timm/{name}"
    tools.require(["timm"], f"timm://{name}")
    from optimizer.frameworks.pytorch import tolerate_torchvision

    tolerate_torchvision()
    import timm

    if not timm.is_model(name) or not timm.get_pretrained_cfg(name).hf_hub_id:
        raise InputError(f"timm has no pretrained `{name}`. {suggest(name, timm.list_models(pretrained=True))}")
    return str(timm.get_pretrained_cfg(name).hf_hub_id)


def _first_file(found: Repository) -> Path | None:
    """Return the file that says what the model is. An adapter or a static embedder has no `config.json`."""
    others = filter(None, map(found.download, ("adapter_config.json", "modules.json")))
    try:
        return found.download(_CONFIG) or next(others, None)
    except (InputError, SetupError) as error:
        if (isinstance(error, InputError) or _offline()) and (other := next(others, None)):
            return other
        raise


def _offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def repository(reference: str) -> Repository | None:
    """Return the repository of `hf://org/name@revision` or `timm://name`, at a commit. None for anything else."""
    scheme, separator, rest = reference.partition("://")
    if not separator or scheme not in SCHEMES:
        return None
    name, _, revision = rest.partition("@")
    tools.require(["timm" if scheme == "timm" else "huggingface-hub"], reference)
    found = Repository(_timm_repository(name) if scheme == "timm" else name, revision or None)
    if found.pinned:
        return found
    # Offline, this is the last download's commit.
    if (config := _first_file(found)) is None:
        raise InputError(f"{found.name} has no config.json, so it is no Transformers or timm model. Download its ONNX.")
    return Repository(found.name, config.parent.name)


def pin_reference(reference: str) -> str:
    found = repository(reference)
    return reference if found is None else f"{reference.partition('://')[0]}://{found.name}@{found.revision}"
