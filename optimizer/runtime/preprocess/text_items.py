"""The forms that an item of text may have, and the inputs that take its tokens."""

from collections.abc import Mapping
from typing import Any

from optimizer.runtime import InputError, Tensor, np
from optimizer.runtime.files import decode_text

# Among a batch's extras, for a model that generates: whether each text was cut to `max_length`.
TRUNCATED = "cut"
_FIELDS = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions", "ids": "ids"}


def is_chat(item: Any) -> bool:
    """Whether it is a list of messages, or a dict that has one under `messages`, perhaps beside `tools`."""
    if isinstance(item, Mapping):
        return "messages" in item or "role" in item
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping)


def is_question(item: Any) -> bool:
    return isinstance(item, Mapping) and item.keys() >= {"question", "context"}


def texts_of(item: Any) -> tuple[str, ...]:
    """Return an item's one text or two."""
    if isinstance(item, str):
        return (item,)
    if isinstance(item, bytes):
        return (decode_text(item, "its bytes"),)
    given = (item["question"], item["context"]) if is_question(item) else item
    texts = tuple(given) if isinstance(given, list | tuple | np.ndarray) else ()
    if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
        raise InputError(
            f"an item must be a text, a pair of texts, or a `question` and its `context`, "
            f"and this is a {type(item).__name__}."
        )
    return texts


def encoding_field(tensor: Tensor) -> str:
    """Return the attribute of an `Encoding` that feeds this input, or an empty text if none does."""
    if (tensor.shape and len(tensor.shape) != 2) or "decoder" in tensor.name.lower():
        return ""
    return next((kind for word, kind in _FIELDS.items() if word in tensor.name.lower()), "")
