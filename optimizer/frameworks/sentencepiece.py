"""Converts a SentencePiece tokenizer that Transformers runs in Python to one that a release can hold."""

import re
import string
from typing import Any

from google.protobuf import empty_pb2, unknown_fields
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from optimizer.runtime import InputError

# Numbers in SentencePiece's model file, of fields and of a value.
_TRAINER, _MODEL_TYPE, _UNIGRAM, _NORMALIZER, _CHARSMAP = 2, 3, 1, 3, 2
# Makes a token that is no piece of this side's so costly that only a character which no piece has gets one.
_LAST_RESORT = -100.0


def _fields(message: bytes) -> dict[int, Any]:
    """Return a message's fields by number. SentencePiece's own classes load only under the protobuf that made them."""
    return {
        each.field_number: each.data for each in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    }


def _normalizer(tokenizer: Any, table: bytes | None) -> Any:
    steps: list[Any] = []
    if hasattr(tokenizer, "canonicalize_text"):
        steps += [normalizers.Lowercase()] if tokenizer.do_lower_case else []
        steps += [normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), "")]
        steps += [normalizers.Replace(Regex(r"\s+"), " ")]
    if table:
        steps.append(normalizers.Precompiled(table))
    return normalizers.Sequence([*steps, normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")])


def convert(tokenizer: Any) -> tuple[Tokenizer, int | None]:
    """Return the tokenizer, and how many of its tokens the model knows, if it has more.

    Marian numbers its pieces by a vocabulary of its own, which also has the target language's and may lack a few.
    """
    pieces = getattr(tokenizer, "spm_source", None) or getattr(tokenizer, "sp_model", None)
    proto = _fields(pieces.serialized_model_proto()) if pieces else {}
    is_unigram = _fields(proto.get(_TRAINER, b"")).get(_MODEL_TYPE, _UNIGRAM) == _UNIGRAM
    if pieces is None or not is_unigram or getattr(tokenizer, "separate_vocabs", False):
        name = f"{type(tokenizer).__name__}{' with `separate_vocabs`' * getattr(tokenizer, 'separate_vocabs', False)}"
        raise InputError(f"a release cannot hold a {name}. Name a `tokenizer.json` of it with `tokenizer`.")
    marks = (pieces.is_control, pieces.is_unknown, pieces.is_byte)
    numbers = [number for number in range(len(pieces)) if not any(is_mark(number) for is_mark in marks)]
    scores = {pieces.id_to_piece(number): pieces.get_score(number) for number in numbers}
    known = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [known.get(number, f"<unused {number}>") for number in range(max(known) + 1)]
    lacking = sorted(scores.keys() - set(tokens))
    vocabulary = [(token, scores.get(token, _LAST_RESORT * len(token) ** 2)) for token in tokens + lacking]
    found = Tokenizer(models.Unigram(vocabulary, tokenizer.unk_token_id, any(map(pieces.is_byte, range(len(pieces))))))
    found.normalizer = _normalizer(tokenizer, _fields(proto.get(_NORMALIZER, b"")).get(_CHARSMAP))
    if hasattr(tokenizer, "spm_source"):
        # A run of characters that this side has no piece for is one unknown token, whatever the other side has.
        letters = "".join(rf"\x{{{ord(piece):x}}}" for piece in scores if len(piece) == 1)
        runs = normalizers.Replace(Regex(f"[^ {letters}]{{2,}}"), "\N{REPLACEMENT CHARACTER}")
        found.normalizer = normalizers.Sequence([found.normalizer, runs])
    found.pre_tokenizer, found.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    found.add_special_tokens(tokenizer.all_special_tokens)
    found.add_tokens([AddedToken(token, normalized=False) for token in tokens if re.fullmatch(">>.+<<", token)])
    end = tokenizer.eos_token
    found.post_processor = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, tokenizer.eos_token_id)])
    return found, len(tokens) if lacking else None
