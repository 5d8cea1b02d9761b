"""Choosing tokens and rendering chats, against Transformers' own."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.utils.chat_template_utils import render_jinja_template

from optimizer import InputError
from optimizer.runtime.engines import kernels, next_token
from optimizer.runtime.generation import GenerationConfig
from optimizer.runtime.generation.rules import apply_rules
from optimizer.runtime.generation.sampling import Sampler
from optimizer.runtime.preprocess import chat


@pytest.mark.parametrize("sampler", [Sampler(0.7), Sampler(2, top_k=5), Sampler(1.3, top_k=9, top_p=0.7)])
def test_tokens_are_drawn_with_the_chances_that_transformers_gives_them(sampler):
    logits = np.random.default_rng(0).normal(0, 1.5, 24).astype(np.float32)
    scores = hf.TemperatureLogitsWarper(float(sampler.temperature))(None, torch.tensor(logits[None]))
    scores = hf.TopPLogitsWarper(sampler.top_p)(None, hf.TopKLogitsWarper(sampler.top_k or 24)(None, scores))
    wanted = scores.softmax(1)[0].numpy()
    sampler = replace(sampler, seed=0).for_prompts([[n] for n in range(80)])
    drawn = np.bincount([sampler.draw(logits, row, step) for row in range(80) for step in range(80)], minlength=24)
    assert not drawn[wanted == 0].any() and np.abs(drawn / drawn.sum() - wanted).max() < 0.02


def test_the_kernel_that_chooses_tokens_compiles():
    assert kernels.compile_kernel(next_token.SOURCE, {"THREADS": next_token.THREADS}, "9.0").startswith(b"\x7fELF")


def test_timestamps_are_paired_as_transformers_pairs_them():
    stated = {"no_timestamps_token_id": 29, "max_initial_timestamp_index": 4}
    settings = GenerationConfig(stop=[20], pad=20, context=99, start=21, timestamps=True, **stated)
    theirs = hf.WhisperTimeStampLogitsProcessor(SimpleNamespace(eos_token_id=20, **stated), begin_index=1)
    random = np.random.default_rng(0)
    for _ in range(20):
        text = [21]
        for new in range(12):
            scores = (random.normal(0, 3, 80) - 4 * (np.arange(80) > 29)).astype(np.float32)
            got = apply_rules(settings, scores, text, new, None)
            assert np.array_equal(got, theirs(torch.tensor([text]), torch.tensor(scores[None]))[0])
            text.append(int(got.argmax()))


TEMPLATE = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
<{{ message.role }}>{% generation %}{{ message.content TRIM }}{% endgeneration %}</{{ strftime_now("%Y") }}>
{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""


@pytest.mark.parametrize("trim", ["", "| trim"])
@pytest.mark.parametrize("last", ["user", "assistant"])
def test_a_template_is_rendered_as_transformers_renders_it(trim, last):
    messages = [{"role": role, "content": " {{ é }} <b> "} for role in ("system", "user", "assistant", last)]
    template, tools = TEMPLATE.replace("TRIM", trim), [{"name": "<é>", "a": 1}]
    ending = {"add_generation_prompt": last == "user", "continue_final_message": last != "user"}
    (wanted,), _ = render_jinja_template([messages], tools, chat_template=template, bos_token="<s>", **ending)
    assert chat.render({"messages": messages, "tools": tools}, template, {"bos_token": "<s>"}) == wanted


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}", "{% if %}"])
def test_a_template_reaches_nothing_outside_its_sandbox(template):
    with pytest.raises(InputError, match="chat template"):
        chat.render([{"role": "user", "content": ""}], template, {})
