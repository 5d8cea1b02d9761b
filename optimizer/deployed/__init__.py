"""`optimizer.verify`: a release against its manifest, and a running server against the release."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimizer.release.reading import open_decrypted
from optimizer.release.verification import Location, check_release, require_trust, run_here
from optimizer.runtime import InputError

if TYPE_CHECKING:
    from optimizer.pipeline.scheduler import Listener


def verify(
    folder: Location,
    *,
    key: Location | None = None,
    run: bool = False,
    out: Location | None = None,
    trust_code: bool = False,
    decrypt: Location | None = None,
    unprotected: bool = False,
    url: str | None = None,
    model: str | None = None,
    engine: str | None = None,
    api_key: str | None = None,
    recipe: Location | None = None,
    variables: Mapping[str, Any] | None = None,
    target: str | Sequence[str] = (),
    cache_dir: Location | None = None,
    listener: Listener | None = None,
) -> dict[str, Any]:
    """Check a release and return its manifest, with what was found on this host or at `url`.

    The options are the command's flags. Only `out` is ever written to. `listener` follows the steps of a `recipe`.
    """
    if url is None and (model or engine or api_key or recipe):
        raise InputError("--recipe, --model, --engine and --api-key-file are for a running server. Add --url.")
    if recipe is None and (variables or target or cache_dir):
        raise InputError("--set, --target and --cache-dir are for a recipe. Add --recipe.")
    if url is None:
        root, manifest = check_release(folder, key)
        if run:
            run_here(root, manifest, out, decrypt, trusted=bool(key or trust_code), unprotected=unprotected)
        elif decrypt:
            with open_decrypted(root, manifest, decrypt):
                pass
        return manifest.to_json()
    if run or out:
        raise InputError("--run judges this host, and --url a server. Give one at a time.")
    from optimizer.deployed.client import Client
    from optimizer.deployed.gates import run_gates
    from optimizer.deployed.judging import judge_server
    from optimizer.recipe.parse import read_recipe

    client, targets = Client(url, api_key), [target] if isinstance(target, str) else target
    parsed = None if recipe is None else read_recipe(Path(recipe), variables or {}, targets)
    root, manifest = check_release(folder, key)
    for entry in manifest.engines:
        require_trust(entry, trusted=bool(key or trust_code))
    gates = partial(run_gates, recipe=parsed, cache_dir=cache_dir, listener=listener) if parsed else None
    return judge_server(root, manifest, client, model, engine, decrypt=decrypt, recipe_gates=gates)
