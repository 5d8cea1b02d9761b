"""Pins a model on the Hugging Face Hub to a commit, so that the key follows its content and not its name."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from optimizer import tools
from optimizer.errors import InputError, SetupError
from optimizer.frameworks import Source


def repository(source: Source) -> str | None:
    """None for a timm name without a weights tag, which only timm can complete."""
    if source.path is not None or source.name is None:
        return None
    if source.framework == "timm_hub" and "/" not in source.name:
        return f"timm/{source.name}" if "." in source.name else None
    return source.name


def pinned(source: Source) -> Source:
    """Asks the hub, unless the recipe names a commit. Offline, the last download's commit is used."""
    name = repository(source)
    if name is None or re.fullmatch("[0-9a-f]{40}", source.revision or "") or not tools.version("huggingface-hub"):
        return source
    from huggingface_hub import errors, hf_hub_download

    try:
        config = hf_hub_download(name, "config.json", revision=source.revision)
    except errors.LocalEntryNotFoundError as error:
        raise SetupError(
            f"the Hugging Face Hub cannot be reached for {name}, and no copy is cached: {error}"
        ) from error
    except (errors.HfHubHTTPError, ValueError) as error:
        cause = str(error).strip().split("\n")[0]
        raise InputError(
            f"the Hugging Face Hub does not give {name} ({cause}). Check the name, or set HF_TOKEN."
        ) from error
    return replace(source, revision=Path(config).parent.name)
