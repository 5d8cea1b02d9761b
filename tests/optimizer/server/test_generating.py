"""Completions, chats and transcriptions, through OpenAI's client."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile

from tests.support import speech
from tests.support.generative import greedy, predict, texts
from tests.support.pairs import validated
from tests.support.programs import wait_for
from tests.support.server import serve

pytestmark = pytest.mark.xdist_group("generation")


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def asked(text):
    return [{"role": "user", "content": text}]


def test_chats_and_completions_are_what_transformers_writes(project, saved, run):
    run("llama")
    prompts = texts(12, 5)
    with serve(project, project.out) as server:
        client = client_of(server)

        def chat(text, **options):
            return client.chat.completions.create(model="recipe", messages=asked(text), **options)

        (wanted,) = greedy(saved, "llama", [asked("w1 w2")], 8)
        reply = chat([{"type": "text", "text": "w1 w2"}], max_completion_tokens=8, n=1, presence_penalty=0)
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (wanted, "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (6, 8, 14)

        *chunks, end, last = chat("w1 w2", max_tokens=8, stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted and len(chunks) > 4
        assert (chunks[0].choices[0].delta.role, end.choices[0].finish_reason) == ("assistant", "length")
        assert (last.choices, last.usage) == ([], reply.usage)

        stop = f" {wanted.split()[3]} "
        stopped = chat("w1 w2", max_tokens=8, stop=stop).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == (wanted.partition(stop)[0], "stop")
        sampling = {"temperature": 1.5, "top_p": 0.9, "seed": 3}
        sampled = chat("w1 w2", max_tokens=8, **sampling).choices[0].message.content
        assert wanted != sampled == predict(project, [asked("w1 w2")], max_new_tokens=8, **sampling)[0]

        completed = client.completions.create(model="recipe", prompt=prompts)
        assert [choice.text for choice in completed.choices] == greedy(saved, "llama", prompts, 16)
        assert server.predict("recipe", prompts[:2], max_new_tokens=3) == greedy(saved, "llama", prompts[:2], 3)
        with ThreadPoolExecutor(12) as pool:
            found = pool.map(lambda n: chat(prompts[n], max_tokens=30 + n).choices[0].message.content, range(12))
            assert list(found) == [greedy(saved, "llama", [asked(prompts[n])], 30 + n)[0] for n in range(12)]

        for said, options in (
            ("`n` cannot be 2", {"n": 2}),
            ("`frequency_penalty` cannot be", {"frequency_penalty": 0.5}),
            ("`logprobs` cannot be", {"logprobs": True}),
            ("`temperature` is 3", {"temperature": 3}),
            ("`reasoning_effort` is not supported", {"reasoning_effort": "low"}),
            ("more than the 96 that the engine holds", {"max_tokens": 96, "stream": True}),
        ):
            with pytest.raises(openai.BadRequestError, match=said):
                chat("w1", **options)
        with pytest.raises(openai.BadRequestError, match="cannot be 'image_url'"):
            chat([{"type": "image_url", "image_url": {"url": "a.png"}}])
        assert (
            project.main(
                "verify", project.out, "--url", server.url, "--recipe", project.path, "--cache-dir", project.cache
            )[0]
            == 0
        )


def test_a_limit_that_the_model_states_takes_the_place_of_the_routes(project, saved, run):
    """It is the number that `predict` writes where nothing is stated. The engine ends this text sooner."""
    run("llama", "[export: {generation: {max_new_tokens: 128}}, build]")
    with serve(project, project.out) as server:
        completed = client_of(server).completions.create(model="recipe", prompt="w1 w2")
    assert completed.usage.completion_tokens > 16
    assert [completed.choices[0].text] == predict(project, ["w1 w2"])


def test_a_client_that_leaves_a_stream_ends_its_texts(project, run):
    run("mistral")
    with serve(project, project.out) as server:
        body = {"model": "recipe", "prompt": texts(2000, 0), "max_tokens": 300, "stream": True}
        connection = server.send("/v1/completions", body)
        with connection.getresponse() as response:
            assert json.loads(response.readline().removeprefix(b"data: "))["choices"][0]["text"]
        connection.close()
        wait_for(lambda: server.metric("optimize_requests_total", status="499"))
        assert server.predict("recipe", ["w1"], max_new_tokens=1)
        steps = server.metric("optimize_batch_size_sum")
        assert server.metric("optimize_queue_depth") == 0 and server.metric("optimize_batch_size_sum") == steps < 20_000


def test_an_encoder_and_its_decoder_are_served_and_verified(project, saved, run):
    run("t5")
    with serve(project, project.out) as server:
        completed = client_of(server).completions.create(model="recipe", prompt=texts(5, 3), max_tokens=6)
        assert [choice.text for choice in completed.choices] == greedy(saved, "t5", texts(5, 3), 6)
        assert server.call("/v2/models/recipe-encoder/ready").status == 200
        assert project.main("verify", project.out, "--url", server.url)[0] == 0


def test_openais_client_transcribes(project):
    speech.write_clips(project)
    validated(project, speech.listener(), **speech.RECIPE)
    file = speech.write_clip(project.folder / "new.wav", "BB AC", 48000)
    with serve(project, project.out, "--max-seconds", 5) as server:

        def transcribe(content=file, **options):
            return client_of(server).audio.transcriptions.create(model="recipe", file=content, **options)

        assert (transcribe(temperature=0).text, transcribe().usage.seconds) == ("BB AC", 2)
        assert transcribe(response_format="text") == "BB AC\n"
        assert transcribe(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:01,")
        assert transcribe(response_format="vtt").startswith("WEBVTT")
        verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
        assert (verbose.duration, [segment.text for segment in verbose.segments]) == (1.5, ["BB AC"])
        soundfile.write(silence := io.BytesIO(), np.zeros(60_000), 8000, format="FLAC")
        for said, options in (
            ("--max-seconds", {"content": silence.getvalue()}),
            ("cannot be read as audio", {"content": str(file).encode()}),
            ("`prompt` is not supported", {"prompt": "AB"}),
            ("`language` is for a speech model that generates", {"language": "en"}),
            ("cannot be `word`", {"timestamp_granularities": ["word", "segment"]}),
        ):
            with pytest.raises(openai.BadRequestError, match=said):
                transcribe(**options)
        long = {"raw": [0.0] * 100, "sampling_rate": 1}
        assert "--max-seconds" in server.call("/predict/recipe", {"items": [long]}).json["error"]
        assert server.call("/predict/recipe", {"items": [str(file)]}).status == 400
        assert project.main("verify", project.out, "--url", server.url, "--recipe", project.path)[0] == 0
