"""Transformers: the model's processor or tokenizer. `transformers_results` has what follows those."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from optimizer.core.system import tools
from optimizer.frameworks.judges import Case, Judge
from optimizer.frameworks.stated.tokenizer import library_tokenizer
from optimizer.runtime import Feed
from optimizer.runtime.preprocess import chat
from optimizer.runtime.preprocess.audio import AudioPreprocessor
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.preprocess.text import TOKENIZER, TextPreprocessor
from optimizer.runtime.preprocess.text_items import is_chat
from optimizer.runtime.speech.recordings import Recording


def _arrays(features: Any) -> Feed:
    return {name: value for name, value in features.items() if isinstance(value, np.ndarray)}


def _tokenizer(case: Case) -> Any:
    import transformers

    if tokenizer := library_tokenizer(case.tokenizer):
        return tokenizer
    if not case.has_module or (path := case.tokenizer.file(TOKENIZER)) is None:
        raise ValueError("it finds no tokenizer of its own")
    # A bare `tokenizer.json`, which gives all that the model takes.
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.TokenizersBackend(tokenizer_file=str(path), model_input_names=names)


def _prepare_text(case: Case, ours: TextPreprocessor, tokenizer: Any) -> Callable[[Any], Feed]:
    if case.files.modules and not case.request.tower:
        # Sentence Transformers sets these, and is not the judge here.
        case = replace(case, stated={*case.stated, "max_length", "prefix"})
        if case.files.settings("sentence_bert_config.json").get("do_lower_case"):
            raise ValueError("Sentence Transformers changes its tokenizer")
    case.apply_sides(tokenizer)
    settings = {"max_length": case.text_limit(tokenizer.model_max_length), "return_tensors": "np"}
    if case.length or ours.pad == "max_length":
        settings["padding"] = "max_length"
        if tokenizer.pad_token_id is None or "pad_id" in case.stated:
            tokenizer.pad_token_id = ours.pad_id or 0
    if "token_types" in case.stated:
        settings["return_token_type_ids"] = ours.token_types
    prefix = ours.prefix if "prefix" in case.stated else ""

    def prepare(item: Any) -> Feed:
        if is_chat(item):
            messages = chat.messages_of(item)
            continues = messages[-1]["role"] == "assistant"
            own = {key: getattr(ours, key) for key in ("chat_template",) if key in case.stated}
            own |= ours.special_tokens if "special_tokens" in case.stated else {}
            ending = {"continue_final_message": continues, "add_generation_prompt": not continues}
            text = tokenizer.apply_chat_template(messages, tokenize=False, **ending, **own)
            return _arrays(tokenizer(text, add_special_tokens=False, truncation=True, **settings))
        first, *second = (item,) if isinstance(item, str) else item
        strategy = "only_second" if second and ours.stride is not None else "longest_first"
        return _arrays(tokenizer(prefix + first, *second, truncation=strategy, **settings))

    return prepare


def _prepare_audio(case: Case, ours: AudioPreprocessor) -> Callable[[Any], Feed]:
    import transformers

    names = {"sampling_rate": "sampling_rate", "normalize": "do_normalize", "window": "n_fft", "hop": "hop_length"}
    stated = {theirs: getattr(ours, key) for key, theirs in names.items() if key in case.stated}
    extractor = transformers.AutoFeatureExtractor.from_pretrained(**case.files.location, **stated)
    settings = {
        "sampling_rate": extractor.sampling_rate,
        "do_normalize": stated.get("do_normalize"),
        "return_tensors": "np",
    }
    return lambda item: _arrays(extractor(Recording(item, extractor.sampling_rate).whole(), **settings))


def load(case: Case) -> Judge:
    if tools.version("torch"):
        from optimizer.frameworks.pytorch import tolerate_torchvision

        tolerate_torchvision()
    import transformers

    ours, processor = case.processor.preprocessor, None
    if isinstance(ours, TextPreprocessor):
        prepare = _prepare_text(case, ours, processor := _tokenizer(case))
    elif isinstance(ours, AudioPreprocessor):
        prepare = _prepare_audio(case, ours)
    else:
        assert isinstance(ours, ImagePreprocessor)
        location = case.files.holder("preprocessor_config.json", "processor_config.json").location
        processor = transformers.AutoImageProcessor.from_pretrained(**location, trust_remote_code=False)

        def prepare(image: Any) -> Feed:
            grey = case.files.settings("config.json").get("num_channels") == 1
            return _arrays(processor(image.convert("L") if grey else image, return_tensors="np"))

    if not case.has_module:
        return Judge(prepare)
    from optimizer.frameworks.judges.transformers_results import with_results

    return with_results(Judge(prepare), case, processor, lambda: _tokenizer(case))
