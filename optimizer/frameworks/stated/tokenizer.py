"""A model's tokenizer as its library builds it, with how that cuts and pads.

Transformers builds a tokenizer from its class and its config, so `tokenizer.json` alone may differ from it. Where it is
installed its own is taken. Elsewhere the config's keys are applied here.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optimizer.core.system import tools
from optimizer.frameworks.model_files import ModelFiles, read_settings
from optimizer.frameworks.stated import Keys, Stated
from optimizer.frameworks.stated.sentence_transformers import ENCODER_FILE
from optimizer.runtime import InputError, OptimizeError
from optimizer.runtime.files import read_text
from optimizer.runtime.preprocess.text import TOKENIZER, TOKENIZER_CONFIG

# Each tokenizer is one of these sets of files. The first two need no more than the `tokenizers` package.
_FORMS = (
    *((TOKENIZER,), ("vocab.txt",), ("vocab.json", "merges.txt"), ("source.spm", "target.spm", "vocab.json")),
    *(("spiece.model",), ("sentencepiece.bpe.model",), ("spm.model",), ("tokenizer.model",)),
)
CHAT_TEMPLATE = "chat_template.jinja"
# Transformers saves a far greater `model_max_length` to mean none.
NO_LIMIT = 10**7
# RoBERTa and its relatives number their positions from after the padding token's.
RESERVED_POSITIONS = 2
# These are in `tokenizer.json` already, are for chat, or say how it was last called.
_INERT = (
    *("tokenizer_class", "backend", "is_local", "local_files_only", "model_type", "tokenizer_file", "use_fast"),
    *("full_tokenizer_file", "special_tokens_map_file", "added_tokens_decoder", "extra_ids", "errors", "from_slow"),
    *("do_basic_tokenize", "never_split", "trim_offsets", "legacy", "sp_model_kwargs", "keep_accents", "remove_space"),
    *("split_by_punct", "vocab_type", "vocab_size", "chat_template", "use_default_system_prompt", "max_len"),
    *("max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id", "padding"),
    *("truncation", "return_attention_mask"),
)


def tokenizer_files(home: ModelFiles) -> tuple[Path, ...]:
    forms = ([home.file(name) for name in form] for form in _FORMS)
    return next((tuple(filter(None, form)) for form in forms if all(form)), ())


def library_tokenizer(home: ModelFiles) -> Any:
    """Return Transformers' tokenizer. None if it is not installed, or cannot make the model's files into one."""
    config, file = home.settings("config.json"), home.file(TOKENIZER)
    describes_one = (config.get("model_type") or home.file(TOKENIZER_CONFIG)) and not home.reference.endswith(".json")
    if not tools.version("transformers") or not describes_one:
        return None
    import transformers

    try:
        location = home.holder(TOKENIZER_CONFIG, TOKENIZER).location
        found = transformers.AutoTokenizer.from_pretrained(**location, trust_remote_code=False)
    except Exception as error:
        print(f"Transformers cannot load the tokenizer: {error!r}")
        return None
    # The architecture's class makes its own kind of tokenizer from any vocabulary, even from one of another kind.
    kind = json.loads(file.read_bytes())["model"].get("type") if file and found.is_fast else None
    return found if kind is None or kind == type(found.backend_tokenizer.model).__name__ else None


def _load_plain(first: Path) -> Any:
    import tokenizers

    if first.name == "vocab.txt":
        return tokenizers.Tokenizer.from_str(tokenizers.BertWordPieceTokenizer(str(first)).to_str())
    if first.suffix != ".json" or first.name == "vocab.json":
        tools.require(["transformers", *["sentencepiece"] * (first.suffix != ".json")], f"the tokenizer {first.name}")
        import transformers

        return transformers.AutoTokenizer.from_pretrained(first.parent, trust_remote_code=False).backend_tokenizer
    return tokenizers.Tokenizer.from_file(str(first))


def _apply_config(tokenizer: Any, keys: Keys) -> None:
    from tokenizers import normalizers, pre_tokenizers

    names = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
    for key, name in (names | {"tokenize_chinese_chars": "handle_chinese_chars"}).items():
        if key in keys and isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
            setattr(tokenizer.normalizer, name, keys[key])
    # Its class would drop the steps that have been put round BERT's.
    steps: Any = tokenizer.normalizer if isinstance(tokenizer.normalizer, normalizers.Sequence) else ()
    if any(isinstance(step, normalizers.BertNormalizer) for step in steps):
        keys.expect("do_lower_case", tokenizer.normalizer.normalize_str("A") == "a")
    if "add_prefix_space" in keys and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = keys["add_prefix_space"]
    added = tokenizer.encode("a").special_tokens_mask
    for key, end in (("add_bos_token", added[:1]), ("add_eos_token", added[-1:])):
        keys.expect(key, False, end == [1])


def _lower_case(tokenizer: Any) -> None:
    from tokenizers import normalizers

    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])])


def _library_defaults(library: Any) -> dict[str, Any]:
    names = ("padding_side", "truncation_side", "model_max_length", "model_input_names", "pad_token")
    found = {name: getattr(library, name) for name in (*names, "clean_up_tokenization_spaces")}
    return {name: value for name, value in found.items() if value is not None}


def _file_defaults(tokenizer: Any) -> dict[str, Any]:
    cutting, padding = tokenizer.truncation or {}, tokenizer.padding or {}
    found = {"padding_side": padding.get("direction"), "truncation_side": cutting.get("direction")}
    found |= {"model_max_length": cutting.get("max_length"), "pad_token": padding.get("pad_token")}
    return {name: value for name, value in found.items() if value is not None}


def _load(home: ModelFiles, files: Sequence[Path]) -> tuple[Any, Keys, int | None]:
    """Return the tokenizer, its config over its own defaults, and how many of its tokens the model knows."""
    config = next((read_settings(path) for path in files if path.name == TOKENIZER_CONFIG), dict[str, Any]())
    library, known = library_tokenizer(home), None
    if library and (library.is_fast or files[0].name != TOKENIZER or hasattr(library, "canonicalize_text")):
        from optimizer.frameworks import sentencepiece

        tokenizer, known = (library.backend_tokenizer, None) if library.is_fast else sentencepiece.convert(library)
    else:
        tokenizer = _load_plain(files[0])
    if library:
        python_only = {"split_special_tokens": library.split_special_tokens}
        return tokenizer, Keys(TOKENIZER_CONFIG, python_only, _library_defaults(library)), known
    keys = Keys(TOKENIZER_CONFIG, config, _file_defaults(tokenizer))
    tokenizer.no_padding()
    _apply_config(tokenizer, keys)
    return tokenizer, keys, None


def read_tokenizer(home: ModelFiles, files: Sequence[Path], model: ModelFiles) -> tuple[bytes, Stated]:
    """Return a `tokenizer.json` that neither cuts nor pads, and its settings. `files` are the tokenizer's own."""
    tools.require(["tokenizers"], "text data")
    try:
        tokenizer, keys, known = _load(home, files)
    except OptimizeError:
        raise
    except Exception as error:
        raise InputError(f"the tokenizer in {files[0].parent} does not load: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if model.settings(ENCODER_FILE).get("do_lower_case"):
        _lower_case(tokenizer)
    if model.modules[:1] and model.modules[0][0] == "StaticEmbedding":
        tokenizer.post_processor = None
    pad = keys.get("pad_token")
    found = {
        "max_length": int(limit) if (limit := keys.get("model_max_length", NO_LIMIT)) < NO_LIMIT else None,
        "cut_side": keys.get("truncation_side"),
        "pad_side": keys.get("padding_side"),
        "pad_id": tokenizer.token_to_id(pad["content"] if isinstance(pad, dict) else pad) if pad else None,
        "token_types": "token_type_ids" in keys.get("model_input_names", ["token_type_ids"]),
        "known_tokens": known,
    }
    # Transformers leaves a BPE's spaces alone, whatever its config says.
    tidy = bool(keys.get("clean_up_tokenization_spaces")) and type(tokenizer.model).__name__ != "BPE"
    tasks = {name: {"clean_up_spaces": tidy} for name in ("text-generation", "text-to-text")}
    inert = [*_INERT, *(key for key in keys if key.endswith(("_token", "_tokens")) and "split" not in key)]
    options = {key: value for key, value in found.items() if value is not None}
    return tokenizer.to_str().encode(), Stated(options, tasks, keys.unread(inert))


def read_chat(home: ModelFiles) -> Stated:
    """Return the tokenizer's chat template, with the special tokens that it may name."""
    config, file = home.settings(TOKENIZER_CONFIG), home.file(CHAT_TEMPLATE)
    template = read_text(file) if file else config.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    # A tokenizer's class may have special tokens that its files leave out.
    library = library_tokenizer(home) if template else None
    given = library.special_tokens_map if library else home.settings("special_tokens_map.json") | config
    texts = {key: token.get("content") if isinstance(token, dict) else token for key, token in given.items()}
    tokens = {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
    return Stated({"chat_template": template, "special_tokens": tokens} if template else {"special_tokens": tokens})
