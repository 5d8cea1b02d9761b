"""The queue between a server and a job, with real engines that a test can hold up."""

from contextlib import closing, contextmanager
from dataclasses import replace
from queue import SimpleQueue
from threading import Event

import numpy as np
import pytest

import optimizer
from optimizer import EngineError, InputError
from optimizer.runtime import Tensor
from optimizer.runtime.engines.runners import FunctionRunner
from optimizer.runtime.generation import GenerationConfig
from optimizer.runtime.generation.continuous import Text, TextBatch, fit_together
from optimizer.runtime.generation.decoder import Decoder
from optimizer.runtime.items import Item
from optimizer.runtime.queues import Request, RequestQueue
from optimizer.runtime.queues.texts import TextQueue
from tests.support.generative import greedy, texts
from tests.support.programs import wait_for
from tests.support.server import SENTENCES, embedded, embedder


def put(queue, stages, *values, **options):
    events = SimpleQueue()
    request = Request(stages, [Item(value, f"items[{n}]") for n, value in enumerate(values)], events.put, **options)
    request.events = events
    queue.put(request)
    return request


def finish(request):
    while request.events.get(timeout=60) is not request:
        pass
    return request.error or request.ordered


@contextmanager
def held(project, fails=lambda feed: False):
    """Yields a queue whose one stream is busy until `go` is set, its predictor, `go`, and the size of each batch."""
    go, sizes = Event(), []
    with optimizer.load(embedder(project)) as engine:

        def run(feed):
            go.wait(60)
            if fails(feed):
                raise MemoryError
            return engine.run(feed)

        own = engine.predictor
        predictor = replace(own, runner=FunctionRunner(run), job=replace(own.job, streams=1))
        with closing(RequestQueue(predictor, lambda value: None, sizes.append)) as queue:
            first = put(queue, predictor, "w0")
            wait_for(lambda: sizes)
            yield queue, predictor, go, sizes
            finish(first)


def test_a_lone_item_runs_at_once_and_those_that_come_meanwhile_share_a_batch(project):
    with held(project) as (queue, predictor, go, sizes):
        requests = [put(queue, predictor, text) for text in SENTENCES[::9]]
        bad, gone = put(queue, predictor, 7, "w1"), put(queue, predictor, "w2")
        assert str(finish(bad)).startswith("items[0]: an item must be a text")
        queue.cancel(gone)
        wait_for(lambda: len(queue._ready) == queue.depth == len(requests))
        go.set()
        assert np.allclose([finish(each)[0] for each in requests], list(map(embedded, SENTENCES[::9])), atol=1e-5)
        assert sizes == [1, len(requests)] and not gone.results


def test_the_oldest_item_runs_next_with_those_nearest_to_it_in_length(project):
    with held(project) as (queue, predictor, go, sizes):
        predictor, order, requests = replace(predictor, job=replace(predictor.job, batch_size=3)), [], []
        for words in (2, 4, 3, 4, 1):
            requests.append(put(queue, predictor, " ".join(["w1"] * words)))
            requests[-1].notify = lambda _, words=words: order.append(words)
            wait_for(lambda: len(queue._ready) == len(requests))
        go.set()
        wait_for(lambda: len(order) == len(requests))
        assert sizes == [1, 3, 2] and sorted(order[:3]) == [1, 2, 3]


def test_a_short_request_does_not_wait_for_all_of_a_long_one(project):
    with held(project) as (queue, predictor, go, sizes):
        long, short = put(queue, predictor, *["w1"] * 5000), put(queue, predictor, "w2")
        short.notify = lambda _: short.events.put(len(long.results))
        go.set()
        assert short.events.get(timeout=60) < 2 * predictor.window
        assert len(finish(long)) == 5000 and max(sizes) == predictor.largest_batch


def test_an_item_that_breaks_the_engine_fails_only_its_own_request(project):
    with held(project, lambda feed: (feed["input_ids"] == 5).any()) as (queue, predictor, go, _):
        good, bad = put(queue, predictor, "w1", "w2"), put(queue, predictor, "w3")
        wait_for(lambda: len(queue._ready) == 3)
        go.set()
        assert isinstance(finish(bad), EngineError)
        assert np.allclose(finish(good), [embedded("w1"), embedded("w2")], atol=1e-5)


@pytest.mark.xdist_group("generation")
@pytest.mark.parametrize(
    ("name", "target", "joins"),
    [
        ("llama", "onnxruntime-cpu", True),
        ("gpt2", "openvino", True),
        ("mistral", "onnxruntime-cpu", True),
        ("t5", "onnxruntime-cpu", False),
    ],
)
def test_texts_join_a_batch_midway_and_each_is_what_it_would_be_alone(
    project, saved, run, monkeypatch, name, target, joins
):
    run(name, target=target)
    prompts, sizes, requests, absorbed, absorb = texts(12, 7), [], [], [], TextBatch.absorb
    monkeypatch.setattr(TextBatch, "absorb", lambda *batches: absorbed.append(absorb(*batches)))
    options = [{"max_new_tokens": 20 - n} | ({"temperature": 1.0, "seed": n} if n % 3 == 1 else {}) for n in range(12)]
    with optimizer.load(project.out) as engine:

        def add(size=0):
            """Another comes after every second step."""
            sizes.append(size)
            if len(sizes) % 2 and (number := len(requests)) < len(prompts):
                requests.append(None)
                predictor = engine.predictor.with_options(**options[number])
                requests[number] = put(queue, predictor, prompts[number], streams_text=True)
                if size:
                    wait_for(lambda: queue._ready)

        with closing(TextQueue(engine.predictor, lambda value: None, add)) as queue:
            add()
            wait_for(lambda: len(requests) == len(prompts) and all(each and each.over for each in requests))
            too_long = put(queue, engine.predictor.with_options(max_new_tokens=999), "w1")
            assert isinstance(finish(too_long), InputError)
        wanted = [engine.predict([prompt], **own)[0] for prompt, own in zip(prompts, options, strict=True)]
    assert [request.ordered[0].text for request in requests] == wanted
    assert wanted[0] == greedy(saved, name, prompts[:1], 20)[0]
    pieces = iter(requests[0].events.get, requests[0])
    assert "".join(piece for _, piece in pieces) == wanted[0]
    assert any(absorbed) == joins and max(sizes) > (3 if joins else 0)


@pytest.mark.xdist_group("generation")
def test_beams_and_a_models_rules_hold_in_the_queue(project, saved, run):
    run("t5")
    prompts = texts(4, 2)
    with optimizer.load(project.out) as engine:
        for settings in ({"num_beams": 3}, {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3}):
            predictor = replace(engine.predictor, generation=replace(engine.predictor.generation, **settings))
            with closing(TextQueue(predictor, lambda value: None, lambda size: None)) as queue:
                requests = [put(queue, predictor.with_options(max_new_tokens=most), *prompts) for most in (5, 9)]
                found = [[written.text for written in finish(request)] for request in requests]
            assert found == [greedy(saved, "t5", prompts, most, **settings) for most in (5, 9)]


def test_short_texts_are_not_padded_to_a_long_one():
    past = Tensor("past_key_values.0.key", "float32", ("batch", 2, "past", 8))
    decoder = Decoder(None, [past], GenerationConfig(stop=[1], pad=0, context=8192))
    long, short = Text(decoder, 6900, 40), Text(decoder, 33, 40)
    assert fit_together([long, long]) and fit_together([short] * 8) and fit_together([Text(decoder, 500, 40), short])
    assert not fit_together([long, short]) and not fit_together([long, Text(decoder, 6000, 2000)])
