"""For `fidelity.py`: every mode of pooling and every module of Sentence Transformers, on a tiny random encoder."""

from functools import partial

import numpy as np
import sentence_transformers as st
import torch
import transformers as hf
from fidelity_cases import VOCABULARY, WORDS, Case, against, texts, tokenizer, unseen_texts, write_texts
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules as m
from sentence_transformers.sentence_transformer.modules.tokenizer import WhitespaceTokenizer
from sentence_transformers.sparse_encoder import modules as sparse

WIDTH = 16
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
SIZES |= {"vocab_size": len(VOCABULARY), "max_position_embeddings": 48, "initializer_range": 0.3}
PROMPT = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}


def _save(folder, model, **settings):
    model.save_pretrained(folder / "encoder")
    tokenizer(**settings).save_pretrained(folder / "encoder")
    return str(folder / "encoder")


def _encoder(folder, lower_case=False, **settings):
    saved = _save(folder, hf.BertModel(hf.BertConfig(**SIZES, output_hidden_states=True)), **settings)
    return m.Transformer(saved, max_seq_length=20, do_lower_case=lower_case)


def _decoder(folder):
    saved = _save(
        folder,
        hf.LlamaModel(hf.LlamaConfig(**SIZES)),
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )
    return m.Transformer(saved)


def _layer_norm():
    module = m.LayerNorm(WIDTH)
    torch.nn.init.normal_(module.norm.weight)
    return module


def _words():
    return m.WordEmbeddings(
        WhitespaceTokenizer(WORDS, stop_words=[]), np.random.default_rng(0).normal(size=(len(WORDS), WIDTH))
    )


def _pooled(*after, mode="mean", encoder=_encoder, **pooling):
    return lambda folder: [encoder(folder), m.Pooling(WIDTH, mode, **pooling), *(make() for make in after)]


def _before_pooling(make):
    return lambda folder: [_encoder(folder), make(), m.Pooling(WIDTH)]


POOLINGS = {mode: _pooled(mode=mode) for mode in m.Pooling.POOLING_MODES} | {
    "several modes": _pooled(mode=("max", "cls", "mean")),
    "lasttoken, padded on the left": _pooled(mode="lasttoken", encoder=_decoder),
    "weightedmean, padded on the left": _pooled(mode="weightedmean", encoder=_decoder),
}
# These have a graph written from their files, so they need no library.
WRITTEN = {
    "Dense": _pooled(partial(m.Dense, WIDTH, 8)),
    "Dense, with GELU and a residual": _pooled(
        partial(m.Dense, WIDTH, 8, activation_function=torch.nn.GELU(), use_residual=True)
    ),
    "Dropout": _pooled(m.Dropout),
    "LayerNorm": _pooled(_layer_norm),
    "Normalize": _pooled(m.Normalize),
}
TRACED = {
    "Dense, with another activation": _pooled(partial(m.Dense, WIDTH, 8, activation_function=torch.nn.Softsign())),
    "BoW": lambda folder: [m.BoW(WORDS)],
    "CNN": _before_pooling(partial(m.CNN, WIDTH, 8, [1, 3])),
    "LSTM": _before_pooling(partial(m.LSTM, WIDTH, 8)),
    "Router": lambda folder: [
        *_pooled()(folder),
        m.Router.for_query_document([m.Dense(WIDTH, 8)], [m.Dense(WIDTH, 8)]),
    ],
    "StaticEmbedding": lambda folder: [m.StaticEmbedding(tokenizer(), embedding_dim=WIDTH)],
    "WeightedLayerPooling": _before_pooling(partial(m.WeightedLayerPooling, WIDTH, 2, 1)),
    "WordEmbeddings": lambda folder: [_words(), m.Pooling(WIDTH)],
    "WordWeights": _before_pooling(partial(m.WordWeights, VOCABULARY, {"cat": 3.0, "the": 0.2})),
}
SETTINGS = {
    "a default prompt": (_pooled(), PROMPT),
    "a prompt that is not pooled": (_pooled(include_prompt=False), PROMPT),
    "`truncate_dim`": (_pooled(m.Normalize), {"truncate_dim": 6}),
    "`do_lower_case`": (_pooled(encoder=partial(_encoder, lower_case=True, do_lower_case=False)), {}),
    "cutting on the left": (_pooled(encoder=partial(_encoder, truncation_side="left")), {}),
}


def _export_encoder(encoder, folder):
    """Leave an ONNX folder, as a hub has them."""
    feed = {name: torch.ones(2, 5, dtype=torch.int64) for name in ("input_ids", "attention_mask")}

    class Tokens(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = encoder

        def forward(self, input_ids, attention_mask):
            return self.encoder(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]

    encoder.set_attn_implementation("eager")
    axes = dict.fromkeys(feed, {0: "batch", 1: "sequence"})  # noqa: RUF024
    names = {"input_names": list(feed), "output_names": ["last_hidden_state"]}
    torch.onnx.export(
        Tokens().eval(), (), folder / "model.onnx", kwargs=feed, dynamic_shapes=axes, external_data=False, **names
    )
    (folder / "model.safetensors").unlink()


def _embedder(modules, settings, bare, folder):
    torch.manual_seed(0)
    st.SentenceTransformer(modules=modules(folder), device="cpu", **settings).save(
        str(folder / "model"), create_model_card=False
    )
    model = st.SentenceTransformer(str(folder / "model"), device="cpu")
    if bare:
        _export_encoder(st.SentenceTransformer(str(folder / "model"), device="cpu")[0].model, folder / "model")
    return write_texts(folder), against(unseen_texts(), model.encode)


def _clip(folder):
    sides = {"text_config": SIZES | {"eos_token_id": 3, "bos_token_id": 2}, "vision_config": SIZES | {"image_size": 32}}
    torch.manual_seed(0)
    saved = _save(
        folder,
        hf.CLIPModel(hf.CLIPConfig(**sides)),
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=48,
    )
    hf.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(saved)
    st.SentenceTransformer(modules=[m.CLIPModel(saved)], device="cpu").save(
        str(folder / "model"), create_model_card=False
    )
    return write_texts(folder), against(
        unseen_texts(), st.SentenceTransformer(str(folder / "model"), device="cpu").encode
    )


def _cross_encoder(activation, folder):
    torch.manual_seed(0)
    saved = _save(folder, hf.BertForSequenceClassification(hf.BertConfig(**SIZES, num_labels=1)))
    model = st.CrossEncoder(saved, activation_fn=activation, max_length=24, device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    return write_texts(folder, pairs=True), against(list(zip(texts(3), unseen_texts(), strict=False)), model.predict)


def _sparse(modules, folder):
    torch.manual_seed(0)
    model = st.SparseEncoder(modules=modules(folder), device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    return write_texts(folder), against(unseen_texts(), lambda text: model.encode(text).to_dense())


def _splade(folder):
    saved = _save(folder, hf.BertForMaskedLM(hf.BertConfig(**SIZES)))
    return [m.Transformer(saved, transformer_task="fill-mask"), sparse.SpladePooling("max")]


SPARSE = {
    "SpladePooling": _splade,
    "SparseAutoEncoder": _pooled(partial(sparse.SparseAutoEncoder, WIDTH, 32, k=4, k_aux=4)),
    "SparseStaticEmbedding": lambda folder: [sparse.SparseStaticEmbedding(tokenizer())],
}


def _logit_score(folder):
    torch.manual_seed(0)
    saved = _save(folder, hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)))
    model = st.CrossEncoder(modules=[m.Transformer(saved, transformer_task="text-generation"), LogitScore(7, 8)])
    model.save(str(folder / "model"), create_model_card=False)
    return write_texts(folder, pairs=True), against(list(zip(texts(3), texts(1), strict=True)), model.predict)


def _multi_vector(folder):
    torch.manual_seed(0)
    model = st.MultiVectorEncoder(_save(folder, hf.BertModel(hf.BertConfig(**SIZES))), device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    return write_texts(folder), against(unseen_texts(), model.encode)


def cases(data):
    for task, group in (("Pooling", POOLINGS), ("Modules", WRITTEN | TRACED), ("Settings", SETTINGS)):
        for name, entry in group.items():
            modules, settings = entry if isinstance(entry, tuple) else (entry, {})
            for bare in (False, True)[: 1 + (name not in TRACED)]:
                yield Case("sentence", name, task, partial(_embedder, modules, settings, bare), bare)
    for name, build in {"CLIPModel": _clip, "LogitScore": _logit_score, "MultiVectorMask": _multi_vector}.items():
        yield Case("sentence", name, "Modules", build)
    yield from (Case("sentence", name, "Modules", partial(_sparse, modules)) for name, modules in SPARSE.items())
    for name in ("Identity", "Sigmoid", "Tanh"):
        yield Case("sentence", name, "A cross-encoder's activation", partial(_cross_encoder, getattr(torch.nn, name)()))
