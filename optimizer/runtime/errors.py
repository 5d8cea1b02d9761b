"""The errors that users see. Each names the place, the cause and the way out, and has its exit code."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

# All but tabs and line ends, with the marks that turn the direction of writing.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class OptimizeError(Exception):
    exit_code = 3
    # The failed run's manifest, once the recipe has been understood.
    manifest: dict[str, Any] | None = None
    # Of every recipe of the run, those that succeeded too.
    manifests: Sequence[dict[str, Any]] = ()

    def __str__(self) -> str:
        return printable(super().__str__())


class GateError(OptimizeError):
    """A gate failed, or a release is not what its manifest says."""

    exit_code = 1


class InputError(OptimizeError):
    """The recipe, the model or the data is wrong."""

    exit_code = 2


class SetupError(OptimizeError):
    """The environment lacks a package or a device."""


class StepError(OptimizeError):
    """A step crashed."""


class EngineError(OptimizeError):
    """A loaded engine cannot run, whatever it is given: it is closed, out of memory, or its device has failed."""


def combine_errors(errors: Iterable[OptimizeError]) -> OptimizeError:
    """Return one error with every message, of the kind that comes first: exit code 2, then 3, then 1."""
    ranked = sorted(errors, key=lambda error: (2, 3, 1).index(error.exit_code))
    return type(ranked[0])("\n".join(dict.fromkeys(map(str, ranked))))


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a sentence with the nearest choice, or with all of them."""
    from difflib import get_close_matches

    known = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(str(word).lower(), known, n=1):
        return f"Did you mean `{known[close[0]]}`?"
    listed = sorted(known.values())
    more = ", ..." if len(listed) > 20 else ""
    return f"Choose from: {', '.join(listed[:20])}{more}." if listed else "There are none."
