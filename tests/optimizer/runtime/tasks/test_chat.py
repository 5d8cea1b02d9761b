"""Chats, sampling, stop strings and streams, through releases."""

import json

import pytest

import optimizer
from optimizer import InputError
from optimizer.runtime.preprocess import chat
from tests.support.generative import greedy, predict, texts

pytestmark = pytest.mark.xdist_group("generation")


def conversation(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


CHATS = [conversation("w1 w2"), conversation(" w3 ", "w4 w5", "w6")]


def test_chats_and_texts_share_a_batch_and_are_answered_as_transformers_does(project, saved, run):
    assert run("llama")["fidelity"]["stages"]["preprocessing"] == 5
    items = [CHATS[0], "w7 w8", CHATS[1]]
    wanted = greedy(saved, "llama", items, 8)
    assert predict(project, [*items, {"messages": CHATS[0]}], max_new_tokens=8) == [*wanted, wanted[0]]
    assert "jinja2==" in (project.out / "requirements.txt").read_text()
    for more in (["w1 w2", "--chat"], ["--jsonl", project.file("chats.jsonl", json.dumps(CHATS[0]))]):
        assert json.loads(project.main("predict", project.out, *more, "--max-new-tokens", 8)[1]) == wanted[0]


def test_data_may_be_chats(project, run):
    lines = [json.dumps({"messages": conversation(*pair)}) for pair in zip(texts(32, 0), texts(32, 1), strict=True)]
    project.file("chats.jsonl", "\n".join(lines))
    data = {name: {"text": "chats.jsonl"} for name in ("calibration", "validation")}
    manifest = run("llama", "[simplify, calibrate, int8, build, parity: {metrics: {token_kl: {max: 0.5}}}]", data=data)
    assert manifest["fidelity"]["stages"]["preprocessing"] == 5
    project.file("chats.jsonl", "\n".join([*lines[:2], '{"messages": [{"role": "user"}]}']))
    with pytest.raises(InputError, match=r"chats.jsonl:3: in `messages`, message 0 needs"):
        run("llama", data=data)


def test_a_template_that_is_rendered_otherwise_than_transformers_does_stops_the_run(run, monkeypatch):
    render = chat.render
    monkeypatch.setattr(chat, "render", lambda *given: render(*given).removeprefix("<start>"))
    with pytest.raises(InputError, match="differs from transformers in its preprocessing, on a chat"):
        run("llama", data={"validation": {"text": "validation.txt", "limit": 31}})


def test_a_bad_chat_fails_alone_and_says_why(project, run):
    run("llama")
    items = [CHATS[0][0], [{"role": "tool", "content": ""}], [{"content": "w1"}]]
    items += [{"messages": CHATS[0], "tool": []}, "w1 \ud83d", CHATS[0]]
    *bad, good = predict(project, items, max_new_tokens=2, errors="return")
    causes = ("a chat is a list of messages", "refuses these messages: no tools", "message 0 needs a `role`")
    causes += ("Did you mean `tools`", "not valid Unicode")
    assert [cause in each["error"] for each, cause in zip(bad, causes, strict=True)] == [True] * 5
    assert isinstance(good, str)
    run("gpt2")
    with pytest.raises(InputError, match="has no chat template"):
        predict(project, CHATS)


def test_a_seeded_answer_does_not_depend_on_its_batch(project, run):
    run("llama")
    prompts, options = texts(6, 5), {"temperature": 1.2, "top_p": 0.9, "max_new_tokens": 20}
    with optimizer.load(project.out) as engine:
        together = engine.predict(prompts, seed=3, **options)
        assert together == [engine.predict([prompt], seed=3, **options)[0] for prompt in prompts]
        assert (
            together
            == engine.predict(prompts[::-1], seed=3, **options)[::-1]
            != engine.predict(prompts, seed=4, **options)
        )
        assert len(set(engine.predict(prompts[:1] * 6, **options))) > 1
        best = engine.predict(prompts, max_new_tokens=20)
        for way in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}):
            assert engine.predict(prompts, **options | way) == best != together


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_stream_is_the_result_in_pieces_and_both_end_before_a_stop_string(project, run, name):
    run(name)
    prompt, options = texts(1, 6)[0], {"temperature": 2, "seed": 0, "max_new_tokens": 12}
    with optimizer.load(project.out) as engine:
        (whole,) = engine.predict([prompt], **options)
        pieces = list(engine.stream(prompt, **options))
        assert "".join(pieces) == whole and len(pieces) > 5
        # It begins within one token, and ends within the next.
        stop = whole[len("".join(pieces[:4])) - 1 :][:3]
        wanted = whole[: whole.index(stop)]
        assert engine.predict([prompt], stop=["never", stop], **options) == [wanted]
        assert "".join(engine.stream(prompt, stop=stop, **options)) == wanted
    words = ("--stream", "--temperature", 2, "--seed", 0, "--max-new-tokens", 12)
    assert project.main("predict", project.out, prompt, *words)[1] == f"{whole}\n"


def test_a_prompt_is_not_held_to_the_length_that_the_data_is_cut_to(project, saved, run):
    run("llama", data={"validation": {"text": "validation.txt", "max_length": 8}})
    assert predict(project, ["w1 w5 " * 20], max_new_tokens=4) == greedy(saved, "llama", ["w1 w5 " * 20], 4)


def test_an_option_is_obeyed_or_refused(project, run):
    run("llama")
    refused = {
        "temperature": -1,
        "top_p": 1.5,
        "top_k": 0,
        "seed": "a",
        "stop": [""],
        "language": "en",
        "timestamps": True,
    }
    with optimizer.load(project.out) as engine:
        for name, value in refused.items():
            with pytest.raises(InputError, match=f"`{name}` is"):
                engine.predict(["w1"], **{name: value})
        with pytest.raises(InputError, match="Did you mean `temperature`"):
            engine.stream("w1", temprature=1)
