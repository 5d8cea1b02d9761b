"""`optimize predict`"""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from optimizer import load
from optimizer.runtime import InputError
from optimizer.runtime.files import decode_text, read_text
from optimizer.runtime.predictor import Item
from optimizer.runtime.processor import Processor


def _read_lines(file: str) -> list[Item]:
    name = "stdin" if file == "-" else file
    text = decode_text(sys.stdin.buffer.read(), name) if file == "-" else read_text(Path(file))
    lines = text.removesuffix("\n").split("\n") if text else []
    return [Item(line, f"{name}:{number}") for number, line in enumerate(lines, 1)]


def _parse_json(line: Item) -> Item:
    try:
        return Item(json.loads(line.value), line.place)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{line.place}: this line is not JSON ({error}). For plain lines, use --lines.") from error


def _with_gaps(lines: list[Item], parse: Callable[[Item], Item]) -> list[Item | None]:
    """Return None for each blank line, which is no item and still has a place. Those at the end have none."""
    while lines and not lines[-1].value.strip():
        lines.pop()
    return [parse(line) if line.value.strip() else None for line in lines]


def _read_items(arguments: Namespace, processor: Processor) -> Sequence[Item | None]:
    if arguments.jsonl:
        return _with_gaps(_read_lines(arguments.jsonl), _parse_json)
    if arguments.lines:
        lines = _read_lines(arguments.lines)
        if processor.preprocessor.kind != "text":
            return _with_gaps(lines, lambda line: Item(line.value.strip(), line.place))
        # A blank line is a text like any other, but no prompt.
        return _with_gaps(lines, lambda line: line) if processor.task.generates else lines
    return [Item(value, f"item {number}") for number, value in enumerate(arguments.items or arguments.pair, 1)]


def main(arguments: Namespace) -> None:
    if sum(map(bool, (arguments.items, arguments.pair, arguments.lines, arguments.jsonl))) != 1:
        raise InputError("give the items in exactly one way: as arguments, or with --pair, --lines or --jsonl.")
    if arguments.items == ["-"]:
        raise InputError("to read items from standard input, write `--lines -` or `--jsonl -`.")
    keys = {"key": arguments.decrypt, "public_key": arguments.key}
    with load(arguments.folder, arguments.engine, allow_unvalidated=arguments.allow_unvalidated, **keys) as engine:
        predictor = engine.predictor.with_token_limit(arguments.max_new_tokens)
        items = _read_items(arguments, predictor.processor)
        if engine.guessed:
            guessed = ", ".join(engine.guessed)
            print(f"warning: the release's preprocessing of raw items is a guess ({guessed}).", file=sys.stderr)
        results = predictor.predict([item for item in items if item])
        for item in items:
            print(json.dumps(item and next(results)))
