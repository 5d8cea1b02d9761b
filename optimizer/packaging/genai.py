"""The file with which onnxruntime-genai opens a decoder's folder."""

import json
from pathlib import Path

from optimizer.backends.description import EngineDescription
from optimizer.runtime import generation
from optimizer.runtime.generation import IDS, LOGITS, MASK, PAST, POSITIONS, PRESENT

_SAME_NAMES = ("min_length", "repetition_penalty", "no_repeat_ngram_size", "num_beams", "length_penalty")


def write_config(folder: Path, engine: EngineDescription) -> None:
    settings, cache = engine.generation, generation.cache_inputs(engine.inputs)
    assert settings is not None
    _, heads, _, size = (size if isinstance(size, int) else 0 for size in cache[0].shape or ())
    names = [tensor.name for tensor in engine.inputs if tensor.name in (IDS, MASK, POSITIONS)]
    # Left alone, it takes half of the CPUs. With 0 it takes a thread for each core, as the engine was timed with.
    on_cpu: dict[str, object] = {"provider_options": [], "intra_op_num_threads": engine.settings.get("threads") or 0}
    options = {"provider_options": [{"cuda": {}}]} if "provider" in engine.settings else on_cpu
    decoder = {
        "filename": engine.file,
        "session_options": options,
        "num_hidden_layers": len(cache) // 2,
        # Only the cache's heads matter to a graph that does its own attention.
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_size": size,
        "hidden_size": heads * size,
        "inputs": {name: name for name in names}
        | {"past_key_names": f"{PAST}%d.key", "past_value_names": f"{PAST}%d.value"},
        "outputs": {
            LOGITS: LOGITS,
            "present_key_names": f"{PRESENT}%d.key",
            "present_value_names": f"{PRESENT}%d.value",
        },
    }
    model = {
        "type": "decoder",
        "context_length": settings.context,
        "vocab_size": next(tensor.shape[-1] for tensor in engine.outputs if tensor.name == LOGITS and tensor.shape),
        "eos_token_id": settings.stop or [settings.pad],
        "pad_token_id": settings.pad,
        "decoder": decoder,
    }
    # Its own limits count the prompt, so it has none for new tokens. It samples only when asked, as `predict` does.
    search = {key: getattr(settings, key) for key in _SAME_NAMES} | {
        "max_length": min(settings.max_length or settings.context, settings.context),
        "early_stopping": settings.early_stopping is True,
        "do_sample": False,
        "top_k": settings.top_k or 0,
        "top_p": settings.top_p or 1.0,
        "past_present_share_buffer": bool(engine.settings.get("in_place")) and settings.num_beams == 1,
    }
    config = {"model": model, "search": search}
    (folder / "genai_config.json").write_text(json.dumps(config, indent=1), encoding="utf-8")
