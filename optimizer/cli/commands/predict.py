"""`optimize predict`"""

import gc
import json
import warnings
from argparse import Namespace
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from optimizer import load
from optimizer.cli.inputs import Entry, Inputs
from optimizer.cli.terminal import item_progress, warn
from optimizer.runtime import InputError
from optimizer.runtime.items import Item
from optimizer.runtime.predictor import Predictor


def _outcomes(predictor: Predictor, inputs: Inputs, *, live: bool) -> Generator[tuple[Entry, Any], None, None]:
    taken: deque[Entry] = deque()

    def items() -> Iterator[Item]:
        for entry in inputs:
            taken.append(entry)
            if entry.item:
                yield entry.item

    with closing(predictor.predict(items(), live=live)) as outcomes:
        for outcome in outcomes:
            while not (entry := taken.popleft()).item:
                yield entry, None
            yield entry, outcome


def _print_results(predictor: Predictor, arguments: Namespace) -> None:
    inputs = Inputs(arguments, predictor.processor)
    pictures = None
    if arguments.draw:
        if (kind := predictor.processor.preprocessor.kind) != "images":
            raise InputError(f"--draw is for images, and this release takes {kind}. Remove it.")
        from optimizer.cli.pictures import Pictures

        pictures = Pictures(arguments, predictor.processor)
    live, done, bad = "-" in (arguments.lines, arguments.jsonl), 0, 0
    with item_progress(inputs.count) as advance, closing(_outcomes(predictor, inputs, live=live)) as outcomes:
        for entry, result in outcomes:
            if isinstance(result, InputError):
                if not arguments.keep_going:
                    raise result
                advance(f"error: {result}")
                result, bad = {"error": str(result)}, bad + 1
            else:
                advance(None)
                if pictures and entry.item:
                    pictures.save(entry, result)
            if inputs.named:
                result = (
                    {"item": entry.name} | ({} if entry.frame is None else {"frame": entry.frame}) | {"result": result}
                )
            print(json.dumps(result), flush=live)
            done += 1
    if inputs.passed_over:
        warn(f"files of other kinds were passed over ({inputs.passed_over}). One is {inputs.example}")
    if bad:
        raise InputError(f"{bad} of {done} items failed. Each has an `error` in place of its result.")


def main(arguments: Namespace) -> None:
    if sum(map(bool, (arguments.items, arguments.pair, arguments.lines, arguments.jsonl))) != 1:
        raise InputError("give the items in exactly one way: as arguments, or with --pair, --lines or --jsonl.")
    if arguments.items == ["-"]:
        raise InputError("to read items from standard input, write `--lines -` or `--jsonl -`.")
    # A job of any length must collect its garbage.
    gc.set_threshold(10_000)
    keys = {"key": arguments.decrypt, "public_key": arguments.key}
    options = {name: getattr(arguments, name) for name in ("batch_size", "top_k", "max_new_tokens")}
    with load(arguments.folder, arguments.engine, allow_unvalidated=arguments.allow_unvalidated, **keys) as engine:
        with warnings.catch_warnings(record=True) as raised:
            predictor = engine.predictor.with_options(**options)
        for warning in raised:
            warn(str(warning.message))
        if engine.guessed:
            warn(f"the release's preprocessing of raw items is a guess ({', '.join(engine.guessed)}).")
        _print_results(predictor, arguments)
