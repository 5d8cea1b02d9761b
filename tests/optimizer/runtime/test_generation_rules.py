"""Our decoder against Transformers' `generate`, on the same PyTorch module."""

import numpy as np
import pytest
import torch

from optimizer.frameworks import generative as wrapping
from optimizer.frameworks import pytorch
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated.generation import read_generation
from optimizer.runtime import Tensor, generation
from optimizer.runtime.engines.runners import FunctionRunner
from optimizer.runtime.generation.decoder import Decoder
from tests.support import generative

# Many tokens end a text, so that beams finish at different lengths.
ENDS = {"eos_token_id": list(range(1, 96, 6))}
SETTINGS = [
    {"repetition_penalty": 1.7},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2},
    {"min_length": 12, **ENDS},
    {"min_new_tokens": 7, "min_length": 14, **ENDS},
    {"forced_bos_token_id": 9, "forced_eos_token_id": 1, "begin_suppress_tokens": list(range(10, 80))},
    {"bad_words_ids": [[1], *([a, b] for a in range(20, 96) for b in (a, 50)), *([a] for a in range(60, 75))]},
    {"max_new_tokens": None, "max_length": 15},
    {"num_beams": 3},
    {"num_beams": 4, **ENDS},
    {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "min_length": 6, "no_repeat_ngram_size": 2, **ENDS},
    {"num_beams": 2, "length_penalty": 0.6, "early_stopping": "never", "repetition_penalty": 1.3, **ENDS},
    {
        "num_beams": 3,
        "renormalize_logits": True,
        "suppress_tokens": list(range(30, 60)),
        "forced_eos_token_id": 1,
        **ENDS,
    },
]


@pytest.fixture(scope="module", params=["gpt2", "t5"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return generative.save(request.param, folder), folder


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: ",".join(settings))
def test_each_text_of_a_batch_is_what_transformers_writes_for_it_alone(saved, settings):
    (model, folder), settings = saved, {"max_new_tokens": 14} | settings
    inputs = [Tensor(name, spec.dtype, spec.shape) for name, spec in wrapping.input_specs(model).items()]
    names = [tensor.name for tensor in inputs]
    outputs = [generation.LOGITS, *(generation.present(tensor.name) for tensor in generation.cache_inputs(inputs))]
    run = pytorch.runner(wrapping.KvCacheWrapper(model, names), names)
    config, _ = read_generation(ModelFiles(".", folder), settings, has_encoder=model.config.is_encoder_decoder)
    decoder = Decoder(FunctionRunner(lambda feed: dict(zip(outputs, run(feed), strict=True))), inputs, config)
    ids, lengths = np.random.default_rng(0).integers(8, 96, (3, 8)), (1, 8, 4)
    mask = (np.arange(8) < np.array(lengths)[:, None]).astype(np.int64)
    found = decoder.generate(generation.with_empty_cache({"input_ids": ids * mask, "attention_mask": mask}, inputs))
    for row, length, got in zip(ids, lengths, found, strict=True):
        wanted = model.generate(torch.tensor(row[None, :length]), **settings)[0].tolist()
        assert got == wanted[1 if model.config.is_encoder_decoder else length :]
