"""The items that a library judges: some of the data's own, and some made of those to show what they would not."""

from collections.abc import Sequence
from typing import Any

from optimizer.runtime import Signature, generation, np
from optimizer.runtime.preprocess import Preprocessor, chat, image_files
from optimizer.runtime.preprocess.audio import AudioPreprocessor
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.preprocess.text import TextPreprocessor
from optimizer.runtime.preprocess.text_items import is_chat
from optimizer.runtime.speech.recordings import Recording

# Width and height. Their margins are odd, one shrinks and one grows, and neither is a multiple of anything.
_SHAPES = {"a wide image": (1031, 467), "a tall image": (149, 307)}
_PLAIN_TEXT = "The quick fox ( who isn't 42 ) jumps - over Zoë's Lazy Dog, for $5.50!"
_PROMPT_WORDS, _MESSAGES = 8, 4


def _images(preprocessor: ImagePreprocessor, given: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image

    found = {
        name: image_files.decode(item, "RGB", pixel_range=preprocessor.pixel_range).convert("RGB")
        for name, item in given.items()
    }
    random, first = np.random.default_rng(0), next(iter(found.values()), Image.new("RGB", (8, 8), "grey"))
    for name, size in _SHAPES.items():
        # Grain shows the filter and a shift of one pixel, which a smooth picture hides.
        grain = random.integers(0, 256, (size[1] // 3, size[0] // 3, 3), np.uint8)
        found[name] = Image.blend(
            first.resize(size), Image.fromarray(grain).resize(size, Image.Resampling.BILINEAR), 0.3
        )
    return found


def _first_words(text: Any) -> str:
    return " ".join(str(text).split(" ")[:_PROMPT_WORDS])


def _short_chat(item: Any) -> list[dict[str, Any]]:
    messages = chat.messages_of(item)[:_MESSAGES]
    return [m | {"content": _first_words(m["content"])} if isinstance(m.get("content"), str) else m for m in messages]


def _texts(preprocessor: TextPreprocessor, given: dict[str, Any], *, generates: bool) -> dict[str, Any]:
    chats = {f"the start of {name}": _short_chat(item) for name, item in given.items() if is_chat(item)}
    chats |= {"a chat": [{"role": "user", "content": _PLAIN_TEXT}]} if preprocessor.chat_template else {}
    given = {name: item for name, item in given.items() if not is_chat(item)}
    first = next(iter(given.values()), "")
    given = given | {"a text with punctuation": _PLAIN_TEXT if isinstance(first, str) else (first[0], _PLAIN_TEXT)}
    if generates:
        return {f"the start of {name}": _first_words(text) for name, text in given.items()} | chats
    items = list(given.values())
    words = [
        word
        for item in items[:-1] or items
        for text in ([item] if isinstance(item, str) else item)
        for word in text.split()
    ]
    count = (preprocessor.max_length or 0) + 9
    long = " ".join(np.random.default_rng(0).choice(words[:500] or ["a"], count))
    return given | {"a long text": long if isinstance(items[0], str) else (items[0][0], long)}


def choose_items(preprocessor: Preprocessor, items: Sequence[Any], data: str, inputs: Signature) -> dict[str, Any]:
    """Return items by what a message calls them. `items` are some of the data set `data`, or none if it is arrays."""
    given = {f"sample {number} of data.{data}": item for number, item in enumerate(items)}
    if isinstance(preprocessor, ImagePreprocessor):
        return _images(preprocessor, given)
    if isinstance(preprocessor, TextPreprocessor):
        return _texts(preprocessor, given, generates=bool(generation.cache_inputs(inputs)))
    if isinstance(preprocessor, AudioPreprocessor) and preprocessor.split:
        # A library has windows of its own, so it judges the first of ours.
        rate, length = preprocessor.sampling_rate, preprocessor.window_length(inputs)
        given = {n: next(preprocessor.cut(Recording(item, rate), inputs, length)).samples for n, item in given.items()}
    return given or {"a second of noise": np.random.default_rng(0).normal(0, 0.1, 16000).astype(np.float32)}
