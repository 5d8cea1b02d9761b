"""The settings of Transformers' feature extractors and CTC tokenizers for speech."""

from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated import RESULTS, UNJUDGED, Keys, Stated, Unread
from optimizer.frameworks.stated.image_processor import processor_settings
from optimizer.runtime.preprocess.text import TOKENIZER_CONFIG

_OURS = {"sampling_rate": "sampling_rate", "do_normalize": "normalize", "n_fft": "window", "hop_length": "hop"}
_DEFAULTS = {"Wav2Vec2FeatureExtractor": {"sampling_rate": 16000, "do_normalize": True}}
# The model's input states its own shape, and whether it takes a mask.
_INERT = ("feature_size", "chunk_length", "n_samples", "nb_max_frames", "mel_filters", "return_attention_mask")


def _ctc_tokens(model: ModelFiles) -> Stated:
    numbers, keys = model.settings("vocab.json"), Keys(TOKENIZER_CONFIG, model.settings(TOKENIZER_CONFIG))
    if not numbers or model.settings("config.json").get("is_encoder_decoder"):
        return Stated()
    keys.expect("tokenizer_class", "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer")
    keys.expect("word_delimiter_token", "|")
    keys.expect("replace_word_delimiter_char", " ")
    numbers = numbers.get(keys["target_lang"], {}) if "target_lang" in keys else numbers
    tokens = {number: token for token, number in numbers.items() if isinstance(number, int)}
    tokens |= {int(number): token["content"] for number, token in keys.get("added_tokens_decoder", {}).items()}
    pad = keys.get("pad_token")
    spelt = {
        number: token.lower() if keys.get("do_lower_case") and token != "[PAD]" else token
        for number, token in tokens.items()
    }
    # The task knows the blank by this name.
    spelt |= {number: "<pad>" for number, token in tokens.items() if token == pad}
    settings = {"vocabulary": tuple(spelt.get(number, "") for number in range(max(spelt, default=-1) + 1))}
    tidy = {"clean_up_spaces": bool(keys.get("clean_up_tokenization_spaces"))}
    return Stated(tasks={"speech-recognition": settings | tidy}, unread=keys.unread(keys, RESULTS))


def read_audio(model: ModelFiles) -> Stated:
    file, given = processor_settings(model, "feature_extractor")
    keys = Keys(file, given, _DEFAULTS.get(given.get("feature_extractor_type", "")))
    keys.expect("feature_extractor_type", "Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor")
    keys.expect("padding_side", "right")
    found = {ours: keys[theirs] for theirs, ours in _OURS.items() if theirs in keys}
    if keys.get("feature_extractor_type") == "WhisperFeatureExtractor":
        # It normalises only when a call asks.
        found["normalize"] = False
    decoders = [Unread("alphabet.json", "language_model", UNJUDGED)] if model.file("alphabet.json") else []
    return Stated(found, unread=keys.unread(_INERT) + decoders) | _ctc_tokens(model)
