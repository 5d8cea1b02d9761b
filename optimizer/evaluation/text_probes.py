"""What only running a text model shows: how many tokens it holds, and whether it ignores padding."""

from collections.abc import Callable
from dataclasses import replace

from optimizer.frameworks.stated.tokenizer import RESERVED_POSITIONS
from optimizer.runtime import Array, Feed, Signature, np
from optimizer.runtime.preprocess import TOKEN_MASK, conform, token_mask
from optimizer.runtime.preprocess.text import TextPreprocessor

Run = Callable[[Feed], Feed]
_LONGEST_TRIED = 2048
_PADDING, _TOLERANCE = 5, 1e-3


def _feed(preprocessor: TextPreprocessor, text: str, inputs: Signature) -> Feed:
    return conform(next(replace(preprocessor, stride=None).prepare([text], inputs)), inputs).feed


def usable_positions(positions: int, preprocessor: TextPreprocessor, text: str, inputs: Signature, run: Run) -> int:
    """Return the most tokens that a model with so many positions takes."""
    if positions > _LONGEST_TRIED:
        return positions - RESERVED_POSITIONS if positions % 64 == RESERVED_POSITIONS else positions
    for length in range(positions, max(positions - RESERVED_POSITIONS - 1, 2), -1):
        try:
            run(_feed(replace(preprocessor, max_length=length), " ".join([text] * length), inputs))
        except Exception as error:
            print(f"The model refuses {length} tokens: {error}")
        else:
            return length
    return positions


def _differs(alone: Array, padded: Array, real: Array) -> bool:
    if padded.shape != alone.shape and padded.shape[1:2] == real.shape:
        padded = padded[:, real]
    comparable = padded.shape == alone.shape and alone.dtype.kind == "f" and alone.size
    return bool(comparable and np.abs(padded - alone).max() > _TOLERANCE * max(np.abs(alone).max(), 1e-3))


def padding_matters(preprocessor: TextPreprocessor, text: str, inputs: Signature, run: Run) -> bool:
    """Whether a text's outputs change when a longer text shares its batch."""
    try:
        alone = _feed(preprocessor, text, inputs)
        length = next(iter(alone.values())).shape[1]
        longer = min(length + _PADDING, preprocessor.max_length or np.inf)
        padded = _feed(replace(preprocessor, max_length=int(longer), pad="max_length"), text, inputs)
        if (real := token_mask(padded).get(TOKEN_MASK)) is None:
            return True
        wanted, got = run(alone), run(padded)
    except Exception as error:
        print(f"Padding could not be tried: {error}")
        return False
    return any(_differs(wanted[name], got[name], real[0]) for name in wanted)
