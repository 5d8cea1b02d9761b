"""Raw items that are nobody's data, to warm a release up and to probe a server. They are the same each time."""

import io
import wave
from typing import Any

from optimizer.runtime import np
from optimizer.runtime.processor import Processor

# What tokenizers differ on, besides their vocabulary: case, accents, digits, marks and spaces.
_AWKWARD = "Zoë's  CAFÉ isn't No. 42 - (at $5.50!) 東京"
_WORDS, _PROMPT_WORDS = 24, 6


def _texts(processor: Processor, count: int) -> list[Any]:
    from optimizer.runtime.preprocess.text import load_tokenizer

    tokenizer, generates = load_tokenizer(processor.preprocessor.files), processor.task.generates
    tokens = np.random.default_rng(0).permutation(tokenizer.get_vocab_size())
    rows = np.resize(tokens, (count, _PROMPT_WORDS if generates else _WORDS)).tolist()
    # A few words show one wrong token best, and many show where a text is cut.
    rows = [row[: 3 + number % len(row)] for number, row in enumerate(rows)]
    texts = [_AWKWARD, *(tokenizer.decode(row) or _AWKWARD for row in rows[1:])]
    if count > 2 and not generates:
        texts[-1] = tokenizer.decode(np.resize(tokens, 600).tolist())
    paired = 1 not in processor.task.text_counts
    return [[texts[number - 1][:40], text] for number, text in enumerate(texts[:count])] if paired else texts[:count]


def _image(number: int) -> bytes:
    from PIL import Image

    patches = np.random.default_rng(number).integers(0, 256, (2 + number % 7, 2 + number % 5, 3), np.uint8)
    size = 257 + 40 * (number % 4), 331 - 50 * (number % 3)
    Image.fromarray(patches).resize(size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _sound(number: int) -> bytes:
    times = np.arange(12_000) / 16_000
    tone = np.sin(2 * np.pi * (120 + 30 * number) * times * (1 + times)) * np.sin(4 * np.pi * times) ** 2
    with wave.open(file := io.BytesIO(), "wb") as written:
        written.setparams((1, 2, 16_000, 0, "NONE", ""))
        written.writeframes((9000 * tone).astype("<i2").tobytes())
    return file.getvalue()


def made_up_items(processor: Processor, count: int) -> list[Any]:
    """Return texts, pairs or files' bytes. There are none for a release that takes only arrays."""
    if (kind := processor.preprocessor.kind) == "text":
        return _texts(processor, count)
    make = {"images": _image, "audio": _sound}.get(kind)
    return list(map(make, range(count))) if make else []
