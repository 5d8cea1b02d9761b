"""Transformers' `generation_config.json`, or the same keys in an older `config.json`."""

from collections.abc import Mapping
from typing import Any

from optimizer.core.system import tools
from optimizer.frameworks import ExportOptions
from optimizer.frameworks.model_files import ADAPTER, ModelFiles
from optimizer.frameworks.stated import RESULTS, Keys, Unread
from optimizer.runtime import InputError, np, suggest
from optimizer.runtime.generation import GenerationConfig, named_token
from optimizer.runtime.generation.decoder import NEW_TOKENS

_CONTEXTS = ("max_target_positions", "max_position_embeddings", "n_positions")
_USUAL_CONTEXT = 512
_SAME_NAMES = (
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "repetition_penalty", "no_repeat_ngram_size"),
    *("bad_words_ids", "forced_bos_token_id", "num_beams", "length_penalty", "early_stopping", "renormalize_logits"),
    *("top_k", "top_p"),
)
_INERT = (
    # Only a call's own `temperature` samples.
    *("do_sample", "temperature", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    # How fast, and what else is returned.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("low_memory", "prefill_chunk_size", "remove_invalid_values", "num_assistant_tokens", "assistant_lookbehind"),
    *("num_assistant_tokens_schedule", "assistant_confidence_threshold", "target_lookbehind", "output_attentions"),
    *("output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    # For the times of single words, and for a prompt of earlier text.
    *("alignment_heads", "prev_sot_token_id"),
)
_OFF = {"encoder_repetition_penalty": 1, "guidance_scale": 1, "num_beam_groups": 1, "num_return_sequences": 1}
# In a `config.json`, all other keys are the network's.
_LEGACY = (
    *(*_SAME_NAMES, *_OFF, "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids"),
    *("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "diversity_penalty", "sequence_bias"),
)
_TOKENS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
_GENERATIVE_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
# By an adapter's `task_type`: a suffix of the class that runs it, whatever its base's is.
_ADAPTED: dict[str | None, str] = {"CAUSAL_LM": "ForCausalLM", "SEQ_2_SEQ_LM": "ForConditionalGeneration"}
_ADAPTED |= dict.fromkeys(("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION"), "")


def may_generate(model: ModelFiles, options: ExportOptions) -> bool:
    """Whether the model's class generates, and the export keeps that class's inputs and outputs."""
    architecture = options.architecture or next(iter(model.settings("config.json").get("architectures") or ()), "")
    if model.base and not options.architecture:
        architecture = _ADAPTED.get(model.settings(ADAPTER).get("task_type"), architecture)
    reshaped = options.inputs or options.outputs or options.dynamic_axes or model.modules
    return architecture.endswith(_GENERATIVE_SUFFIXES) and not reshaped


def _languages(keys: Keys) -> dict[str, int]:
    """Return each language's token by its code, and by its English name where Transformers is there to say."""
    tokens = {name.strip("<|>"): token for name, token in keys.get("lang_to_id", {}).items()}
    if not (tokens and tools.version("transformers")):
        return tokens
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return tokens | {name: tokens[code] for name, code in TO_LANGUAGE_CODE.items() if code in tokens}


def _speech_prompt(keys: Keys, config: Mapping[str, Any]) -> list[list[int]]:
    """Return the choices for a speech model's first tokens: its language, its task, and no timestamps."""
    languages, tasks = sorted(keys.get("lang_to_id", {}).values()), keys.get("task_to_id", {})
    forced = keys.get("forced_decoder_ids", config.get("forced_decoder_ids")) or []
    keys.get("is_multilingual")
    if "language" in keys or "task" in keys:
        language = [named_token("language", keys["language"], _languages(keys))] if "language" in keys else languages
        choices = [language, [named_token("task", keys.get("task", "transcribe"), tasks)]]
    else:
        choices = [languages if token is None else [token] for _, token in forced] or [languages]
    last = [keys["no_timestamps_token_id"]]
    return [tokens for tokens in choices if tokens and tokens != last] + [last]


def _tokens(value: Any) -> list[int]:
    return list(np.ravel([] if value is None else value).tolist())


def read_generation(
    model: ModelFiles, overrides: Mapping[str, Any], *, has_encoder: bool
) -> tuple[GenerationConfig, list[Unread]]:
    """Return the model's settings with the recipe's `overrides`, which must all be obeyed, and its unread keys."""
    config, given = model.settings("config.json"), model.settings("generation_config.json")
    file = "generation_config.json" if given else "config.json"
    given = given or {key: config[key] for key in (*_LEGACY, "eos_token_id") if key in config}
    keys = Keys(file, given | dict(overrides), _OFF | {k: config[k] for k in _TOKENS if config.get(k) is not None})
    stop, start = _tokens(keys.get("eos_token_id")), keys.get("decoder_start_token_id", keys.get("bos_token_id", 0))
    found = {key: keys[key] for key in _SAME_NAMES if key in keys} | {
        "stop": stop,
        "pad": keys.get("pad_token_id", next(iter(stop), 0)),
        "context": next((config[key] for key in _CONTEXTS if config.get(key)), _USUAL_CONTEXT),
        "start": start if has_encoder else None,
        "suppress": keys.get("suppress_tokens", []),
        "suppress_first": keys.get("begin_suppress_tokens", []),
        "forced_eos_token_id": _tokens(keys.get("forced_eos_token_id")),
    }
    if has_encoder and ("no_timestamps_token_id" in keys):
        found["forced"] = _speech_prompt(keys, config)
        found |= {"languages": _languages(keys), "tasks": keys.get("task_to_id", {})}
        found |= {key: keys.get(key) for key in ("no_timestamps_token_id", "max_initial_timestamp_index")}
        # Its `max_length` does not count those.
        found.setdefault("max_new_tokens", found.pop("max_length", None))
    if not (found.get("max_length") or found.get("max_new_tokens")):
        found |= {"max_new_tokens": found["context"]} if has_encoder else {"usual_new_tokens": NEW_TOKENS}
    unread = keys.unread(_INERT, RESULTS)
    obeyed = overrides.keys() - {each.key for each in unread} - set(_INERT)
    if stray := [key for key in overrides if overrides[key] and key not in obeyed]:
        raise InputError(f"`export.generation.{stray[0]}` cannot be obeyed. {suggest(stray[0], _SAME_NAMES)}")
    try:
        return GenerationConfig.from_json(found), unread
    except ValueError as error:
        raise InputError(f"{'export.generation or ' * bool(overrides)}{file}: {error}. Correct it.") from error
