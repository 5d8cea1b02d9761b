"""`optimize predict`"""

import json
import sys
from argparse import Namespace
from pathlib import Path

from optimizer import load
from optimizer.runtime import InputError
from optimizer.runtime.files import decode_text, read_text
from optimizer.runtime.predictor import Item


def _read_lines(file: str) -> list[Item]:
    name = "stdin" if file == "-" else file
    text = decode_text(sys.stdin.buffer.read(), name) if file == "-" else read_text(Path(file))
    return [Item(line, f"{name}:{number}") for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _parse_json(line: Item) -> Item:
    try:
        return Item(json.loads(line.value), line.place)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{line.place}: this line is not JSON ({error}). For plain lines, use --lines.") from error


def _read_items(arguments: Namespace) -> list[Item]:
    if sum(map(bool, (arguments.items, arguments.pair, arguments.lines, arguments.jsonl))) != 1:
        raise InputError("give the items in exactly one way: as arguments, or with --pair, --lines or --jsonl.")
    if arguments.lines:
        return _read_lines(arguments.lines)
    if arguments.jsonl:
        return list(map(_parse_json, _read_lines(arguments.jsonl)))
    if arguments.items == ["-"]:
        raise InputError("to read items from standard input, write `--lines -` or `--jsonl -`.")
    return [Item(value, f"item {number}") for number, value in enumerate(arguments.items or arguments.pair, 1)]


def main(arguments: Namespace) -> None:
    items = _read_items(arguments)
    folder, unvalidated = arguments.folder, arguments.allow_unvalidated
    with load(folder, arguments.engine, allow_unvalidated=unvalidated, key=arguments.decrypt) as engine:
        predictor = engine.predictor.with_token_limit(arguments.max_new_tokens)
        if predictor.processor.preprocessor.kind != "text" and arguments.lines:
            items = [Item(line.value.strip(), line.place) for line in items]
        if engine.guessed:
            guessed = ", ".join(engine.guessed)
            print(f"warning: the release's preprocessing of raw items is a guess ({guessed}).", file=sys.stderr)
        for result in predictor.predict(items):
            print(json.dumps(result))
