"""Pins a model on the Hugging Face Hub to a commit, so that the key follows its content and not its name."""

import re
from dataclasses import dataclass
from pathlib import Path

from optimizer.core.system import tools
from optimizer.runtime import InputError, SetupError, suggest

SCHEMES = ("hf", "timm")
_CONFIG = "config.json"
_REFUSED = (401, 403)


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

        known = try_to_load_from_cache(self.name, file, revision=self.revision) if self.pinned else None
        return Path(known) if isinstance(known, str) else known is None

    def has(self, file: str) -> bool:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if (known := self._cached(file)) is not True:
            return bool(known)
        try:
            get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.revision))
        except Exception as error:
            self._require_access(error)
            return False
        return True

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
        from huggingface_hub import constants, errors, hf_hub_download

        if (known := self._cached(file)) is not True:
            return known or None
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except (errors.HfHubHTTPError, errors.EntryNotFoundError, ValueError) as error:
            self._require_access(error)
            status = _status(error)
            if isinstance(error, errors.RemoteEntryNotFoundError) or (self.pinned and status in (403, 404)):
                return None
            if isinstance(error, errors.LocalEntryNotFoundError) and status is None:
                # Offline, what was never downloaded is taken to be absent.
                if self.pinned and constants.HF_HUB_OFFLINE:
                    return None
                raise SetupError(
                    f"the Hugging Face Hub cannot be reached for {self.name}, and {file} is not cached. "
                    "Connect, name a local folder, or set HF_HUB_OFFLINE=1 to use only what is cached."
                ) from error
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
    if (config := found.download(_CONFIG)) is None:
        raise InputError(f"{found.name} has no config.json, so it is no Transformers or timm model. Download its ONNX.")
    return Repository(found.name, config.parent.name)


def pin_reference(reference: str) -> str:
    found = repository(reference)
    return reference if found is None else f"{reference.partition('://')[0]}://{found.name}@{found.revision}"
