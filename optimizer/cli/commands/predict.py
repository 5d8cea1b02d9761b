"""`optimize predict`"""

import gc
import json
import sys
import warnings
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from optimizer import load
from optimizer.cli.inputs import Entry, Inputs
from optimizer.cli.terminal import item_progress, warn
from optimizer.runtime import InputError
from optimizer.runtime.errors import printable
from optimizer.runtime.items import Item
from optimizer.runtime.predictor import Predictor

_OPTIONS = (
    "batch_size",
    "top_k",
    "prompt_name",
    "max_new_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "language",
    "task",
    "timestamps",
)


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


def _saver(predictor: Predictor, arguments: Namespace) -> Callable[[Entry, Any], None] | None:
    """Return what writes a file for each result, if one is asked for."""
    if arguments.draw:
        if (kind := predictor.processor.preprocessor.kind) != "images":
            raise InputError(f"--draw is for images, and this release takes {kind}. Remove it.")
        from optimizer.cli.pictures import Pictures

        return Pictures(arguments, predictor.processor).save
    if arguments.out:
        from optimizer.cli.subtitles import SubtitleFiles

        return SubtitleFiles(arguments).save
    return None


def _print_subtitles(predictor: Predictor, inputs: Inputs, form: str) -> None:
    from optimizer.runtime.speech.subtitles import subtitles

    items = [entry.item for entry in islice(inputs, 2) if entry.item]
    if len(items) != 1:
        raise InputError(f"--format {form} prints one recording's subtitles. For several, add --out FOLDER.")
    if isinstance(result := next(predictor.predict(items)), InputError):
        raise result
    sys.stdout.flush()
    sys.stdout.buffer.write(subtitles(result["segments"], form).encode())


def _print_streams(predictor: Predictor, inputs: Inputs) -> None:
    for entry in inputs:
        for piece in predictor.stream(entry.item) if entry.item else ():
            # A model's text must not steer the terminal.
            print(printable(piece), end="", flush=True)
        print(flush=True)


def _print_results(predictor: Predictor, inputs: Inputs, arguments: Namespace) -> None:
    save, unanswered = _saver(predictor, arguments), False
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
                unanswered |= result == "" and isinstance(getattr(entry.item, "value", None), str)
                if save and entry.item:
                    save(entry, result)
            if inputs.named:
                frame = {} if entry.frame is None else {"frame": entry.frame}
                result = {"item": entry.name, **frame, "result": result}
            print(json.dumps(result), flush=live)
            done += 1
    if unanswered and getattr(predictor.processor.preprocessor, "chat_template", None):
        warn("a text was taken as it is, and the model ended it there. To ask a chat model something, add --chat")
    if inputs.passed_over:
        warn(f"files of other kinds were passed over ({inputs.passed_over}). One is {inputs.example}")
    if bad:
        raise InputError(f"{bad} of {done} items failed. Each has an `error` in place of its result.")


def _check_flags(arguments: Namespace) -> None:
    if sum(map(bool, (arguments.items, arguments.pair, arguments.lines, arguments.jsonl))) != 1:
        raise InputError("give the items in exactly one way: as arguments, or with --pair, --lines or --jsonl.")
    if arguments.items == ["-"]:
        raise InputError("to read items from standard input, write `--lines -` or `--jsonl -`.")
    if arguments.out and arguments.format == "json":
        raise InputError("--out is for subtitles. Add `--format srt` or `--format vtt`.")
    if arguments.format != "json" and arguments.timestamps is False:
        raise InputError("subtitles need timestamps. Remove --no-timestamps.")
    given = [name for name in ("named", "keep_going", "draw", "timestamps") if getattr(arguments, name)]
    if arguments.stream and (others := given + ["format"] * (arguments.format != "json")):
        raise InputError(f"--stream prints plain text, which --{others[0].replace('_', '-')} does not. Remove one.")


def main(arguments: Namespace) -> None:
    _check_flags(arguments)
    # A job of any length must collect its garbage.
    gc.set_threshold(10_000)
    keys = {"key": arguments.decrypt, "public_key": arguments.key, "trust_code": arguments.trust_code}
    options = {name: getattr(arguments, name) for name in _OPTIONS}
    options |= {"timestamps": True} if arguments.format != "json" else {}
    with load(arguments.folder, arguments.engine, allow_unvalidated=arguments.allow_unvalidated, **keys) as engine:
        with warnings.catch_warnings(record=True) as raised:
            predictor = engine.predictor.with_options(**options)
        for warning in raised:
            warn(str(warning.message))
        if engine.guessed:
            warn(f"the release's preprocessing of raw items is a guess ({', '.join(engine.guessed)}).")
        inputs = Inputs(arguments, predictor.processor)
        if arguments.stream:
            _print_streams(predictor, inputs)
        elif arguments.format != "json" and not arguments.out:
            _print_subtitles(predictor, inputs, arguments.format)
        else:
            _print_results(predictor, inputs, arguments)
