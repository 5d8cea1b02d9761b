"""For `--api-key-file`."""

import re
from pathlib import Path

from optimizer.runtime import InputError
from optimizer.runtime.files import read_text


def read_api_key(path: Path) -> str:
    if not re.fullmatch("[!-~]+", key := read_text(path).strip()):
        raise InputError(
            f"{path} must hold one API key, in ASCII with no spaces. Make one with `openssl rand -hex 32`."
        )
    return key
