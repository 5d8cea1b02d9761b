"""The files of Sentence Transformers: the modules after the encoder, the default prompt and the limit of length."""

from dataclasses import dataclass, replace
from typing import Any

from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated import RESULTS, Keys, Stated, Unread

MODEL_FILE, ENCODER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
# Each mode of pooling, by the flag that older versions saved for it, in the order in which they are joined.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# By PyTorch's class: ONNX's operator.
ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid", "GELU": "Gelu"}
_SCORE_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_SIZES = ("embedding_dimension", "word_embedding_dimension", "in_features", "out_features", "dimension", "bias")


@dataclass(frozen=True)
class Layer:
    """A Dense, LayerNorm or Normalize module. Its weights are in its `folder`."""

    kind: str
    folder: str
    activation: str = "Identity"
    residual: bool = False


@dataclass(frozen=True)
class SentenceHead:
    """What makes one vector of an encoder's tokens."""

    modes: tuple[str, ...]
    layers: tuple[Layer, ...] = ()
    # Whether the prompt's tokens are left out of the pooling.
    skips_prompt: bool = False
    # How many of the vector's numbers are kept.
    width: int | None = None


def _default_prompt(model: ModelFiles) -> str:
    config = model.settings(MODEL_FILE)
    return (config.get("prompts") or {}).get(config.get("default_prompt_name")) or ""


def is_cross_encoder(model: ModelFiles) -> bool:
    marks = model.settings("config.json").keys() & {"sbert_ce_default_activation_function", "sentence_transformers"}
    return model.settings(MODEL_FILE).get("model_type") == "CrossEncoder" or (bool(marks) and not model.modules)


def _module_keys(model: ModelFiles, folder: str) -> Keys:
    keys = Keys(f"{folder}/config.json", model.settings(f"{folder}/config.json"))
    for key in ("module_input_name", "module_output_name"):
        keys.expect(key, "sentence_embedding")
    return keys


def _pooling(keys: Keys) -> SentenceHead:
    flagged = [mode for flag, mode in _FLAGS.items() if keys.get(flag)]
    modes = keys.get("pooling_mode", flagged or "mean")
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if not set(modes) <= set(_FLAGS.values()):
        keys.refuse("pooling_mode")
    return SentenceHead(modes, skips_prompt=not keys.get("include_prompt", True))


def _layer(kind: str, folder: str, keys: Keys) -> Layer:
    if kind != "Dense":
        return Layer(kind, folder)
    library, _, activation = keys.get("activation_function", "torch.Tanh").rpartition(".")
    if activation not in ACTIVATIONS or not library.startswith("torch"):
        keys.refuse("activation_function")
    return Layer(kind, folder, activation, keys.get("use_residual", False))


def read_head(model: ModelFiles) -> tuple[SentenceHead | None, list[Unread]]:
    """Return what follows the encoder, and the modules and keys that a graph cannot be written for from its files."""
    head, unread = None, []
    for number, (kind, folder) in enumerate(model.modules):
        if kind == "Dropout" or (number == 0 and kind in ("Transformer", "CLIPModel")):
            continue
        keys = _module_keys(model, folder)
        if kind == "Pooling" and head is None:
            head = _pooling(keys)
        elif kind in ("Dense", "LayerNorm", "Normalize") and head:
            head = replace(head, layers=(*head.layers, _layer(kind, folder, keys)))
        else:
            keys = Keys("modules.json", {kind: True})
        unread += keys.unread(_SIZES, RESULTS)
    if head:
        head = replace(head, width=model.settings(MODEL_FILE).get("truncate_dim"))
    return head, unread


def _score_activation(model: ModelFiles, keys: Keys) -> dict[str, dict[str, Any]]:
    config = model.settings("config.json")
    older = (config.get("sentence_transformers") or {}).get("activation_fn")
    named = keys.get("activation_fn", older or config.get("sbert_ce_default_activation_function"))
    activation = _SCORE_ACTIVATIONS.get(str(named or "Sigmoid").rpartition(".")[2])
    if activation is None:
        keys.refuse("activation_fn")
    return {"reranking": {"activation": activation}}


def read_text_settings(model: ModelFiles) -> Stated:
    """Return what they say of texts and scores. The tokenizer's reader obeys `do_lower_case`."""
    own, encoder = Keys(MODEL_FILE, model.settings(MODEL_FILE)), Keys(ENCODER_FILE, model.settings(ENCODER_FILE))
    own.expect("model_type", "SentenceTransformer", "CrossEncoder")
    encoder.expect("transformer_task", "feature-extraction", "sequence-classification")
    encoder.expect("module_output_name", "token_embeddings", "scores")
    plain = [{"text": {"method": "forward", "method_output_name": name}} for name in ("last_hidden_state", "logits")]
    encoder.expect("modality_config", *plain)
    found = {"prefix": _default_prompt(model), "max_length": encoder.get("max_seq_length")}
    tasks = _score_activation(model, own) if is_cross_encoder(model) else {}
    inert = ("prompts", "default_prompt_name", "truncate_dim", "similarity_fn_name", "keep_in_fp32_modules")
    unread = own.unread(inert, RESULTS) + encoder.unread(("do_lower_case", "unpad_inputs"), RESULTS)
    return Stated({key: value for key, value in found.items() if value}, tasks, unread)
