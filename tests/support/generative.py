"""Tiny Transformers models of the architectures that generate, with random weights and a tokenizer of whole words.

`python -m tests.support.generative FOLDER` exports them for the tests on a GPU, whose host may have no PyTorch.
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import optimizer
from optimizer.frameworks.pytorch import tolerate_torchvision
from passes.export import TOKENIZER_FOLDER

WORDS = ["<pad>", "</s>", "<unk>", "<start>", "<en>", "<de>", "<transcribe>", "<plain>", *(f"w{n}" for n in range(88))]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
WHISPER = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
CHAT = """{{ bos_token }}{% for message in messages %}
  {% if message.role == "tool" %}{{ raise_exception("no tools") }}{% endif %}
  {{ "<en>" if message.role == "user" else "<de>" }} {{ message.content | trim }} {{ eos_token }}
{% endfor %}{% if add_generation_prompt %}<de>{% endif %}"""
PLAIN = "[simplify, build, parity]"
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=64, n_layer=2, n_head=2, n_positions=96, **TOKENS)),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=96,
            **TOKENS,
        )
    ),
    "mistral": lambda: hf.MistralForCausalLM(
        hf.MistralConfig(
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            max_position_embeddings=400,
            sliding_window=6,
            **TOKENS,
        )
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=2, n_positions=24, decoder_start_token_id=0, **TOKENS
        )
    ),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            d_model=32,
            max_source_positions=50,
            max_target_positions=24,
            decoder_start_token_id=3,
            begin_suppress_tokens=None,
            **WHISPER,
            **TOKENS,
        )
    ),
}


def save(name, folder):
    """Returns the model."""
    tolerate_torchvision()
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    with torch.no_grad():
        # As it is initialised, a model repeats one token whatever it reads.
        for key, weights in model.named_parameters():
            if weights.ndim > 1:
                weights.normal_(0, 0.2 if "embed" in key or "wte" in key or "shared" in key else 0.25)
    if name == "llama":
        model.generation_config.update(do_sample=True, top_p=0.95)
    if name == "whisper":
        model.generation_config = hf.GenerationConfig(
            lang_to_id={"<|en|>": 4, "<|de|>": 5},
            task_to_id={"transcribe": 6, "translate": 2},
            no_timestamps_token_id=7,
            forced_decoder_ids=[[1, None], [2, 6]],
            is_multilingual=True,
            decoder_start_token_id=3,
            suppress_tokens=list(range(2, 8)),
            begin_suppress_tokens=[1],
            max_length=24,
            pad_token_id=0,
            eos_token_id=1,
        )
        hf.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:8])
    if name == "t5":
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="</s>",
        bos_token="<start>",
        chat_template=CHAT if name == "llama" else None,
    ).save_pretrained(folder)
    return model


def texts(count, seed):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[8:], random.integers(4, 20))) for _ in range(count)]


def predict(project, items, **options):
    with optimizer.load(project.out) as engine:
        return engine.predict(items, **options)


def greedy(saved, name, prompts, most, **settings):
    """What Transformers writes after each text or chat."""
    tokenizer, found = hf.AutoTokenizer.from_pretrained(saved[0] / name), []
    for prompt in prompts:
        if isinstance(prompt, str):
            ids = tokenizer(prompt, return_tensors="pt").input_ids
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt").input_ids
        tokens = saved[1][name].generate(ids, max_new_tokens=most, do_sample=False, **settings)[0]
        found.append(tokenizer.decode(tokens[0 if name == "t5" else ids.shape[1] :], skip_special_tokens=True))
    return found


def export(name, folder):
    """Write the model as a folder of ONNX and its settings."""
    save(name, folder)
    with TemporaryDirectory() as scratch:
        recipe = Path(scratch, "recipe.yaml")
        Path(scratch, "texts.txt").write_text("\n".join(texts(2, 0)))
        data = {"validation": {"text": "texts.txt"}}
        recipe.write_text(json.dumps({"model": str(folder.absolute()), "data": data, "passes": ["build"]}))
        optimizer.run(recipe, Path(scratch, "out"), cache_dir=Path(scratch, "cache"))
        for path in next(Path(scratch, "cache").rglob(TOKENIZER_FOLDER)).parent.glob("model.onnx*"):
            shutil.copyfile(path, folder / path.name)
    (folder / "model.safetensors").unlink()


if __name__ == "__main__":
    for each in ("gpt2", "llama", "t5"):
        export(each, Path(sys.argv[1], each))
