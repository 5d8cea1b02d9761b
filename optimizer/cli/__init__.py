"""The `optimize` command: results on standard output, progress and errors on standard error."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path

from optimizer.cli.terminal import PrintableStream
from optimizer.runtime import OptimizeError

_EXITS = """exit codes:
  0  every gate passed, or validation was explicitly deferred
  1  a gate failed, or verify found a mismatch
  2  the recipe, the model or the data is wrong
  3  the environment lacks something, or a step crashed"""
_STOPS = (signal.SIGINT, signal.SIGTERM)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"`{text}` is not KEY=VALUE")
    return name, value


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"`{text}` is not a whole number of at least 1")
    return int(text)


def _top_k(text: str) -> int | None:
    return None if text == "all" else _positive(text)


def _add_generating_options(predict: argparse.ArgumentParser) -> None:
    text = predict.add_argument_group("models that generate").add_argument
    text("--chat", action="store_true", help="take each text as a user's message, in the model's chat template")
    text("--system", metavar="TEXT", help="the same, after this system message")
    text("--max-new-tokens", type=int, metavar="N", help="end a text after so many tokens")
    text("--stop", action="append", metavar="TEXT", help="end a text before this. It may be given several times")
    text("--temperature", type=float, metavar="T", help="sample the tokens, and do not take the best")
    text("--top-p", type=float, metavar="P", help="sample among the likeliest tokens that have this chance together")
    text("--seed", type=int, metavar="N", help="sample the same text each time")
    text("--stream", action="store_true", help="print each text as it is written, and not as JSON")
    speech = predict.add_argument_group("speech").add_argument
    speech("--language", metavar="CODE", help="the language that is spoken (default: the release's, or detect it)")
    speech("--task", metavar="TASK", help="transcribe, or translate into English")
    speech("--timestamps", action=argparse.BooleanOptionalAction, help="give segments with their times")
    speech("--format", choices=("json", "srt", "vtt"), default="json", help="write subtitles in place of JSON")
    speech("--out", type=Path, metavar="FOLDER", help="save each recording's subtitles there, and do not print them")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"`{text}` is not a port from 0 to 65535")
    return int(text)


def _add_serving_options(serve: argparse.ArgumentParser) -> None:
    serve.add_argument("folders", nargs="+", metavar="DIR", help="an output folder, or an OCI layout that holds it")
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs an API key (default: %(default)s)")
    serve.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    keys = serve.add_mutually_exclusive_group().add_argument
    keys("--api-key-file", type=Path, metavar="FILE", help="answer only clients that send the key in this file")
    keys("--no-api-key", action="store_true", help="answer anyone who reaches the port")
    limits = {
        "body": (32, "MiB in a request. All under way may have 8 times that, as may one of binary tensors"),
        "items": (2048, "items in a request"),
        "pixels": (64_000_000, "pixels in an image"),
        "seconds": (7200, "seconds in a recording"),
        "queue": (256, "requests under way for a model, beyond which the answer is 429"),
    }
    limit = serve.add_argument_group("limits").add_argument
    for name, (default, meaning) in limits.items():
        limit(f"--max-{name}", type=_positive, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")


def _add_wire_options(verify: argparse.ArgumentParser) -> None:
    wire = verify.add_argument_group("a running server").add_argument
    wire("--url", help="also replay its samples through the server there, which is `optimize serve` or Triton")
    wire("--recipe", type=Path, help="also run this recipe's accuracy gates through the server")
    wire("--model", metavar="NAME", help="the server's name for it (default: the release's, or its Triton package's)")
    wire("--engine", metavar="ID", help="the engine that the server has, if the release has several")
    wire("--api-key-file", type=Path, metavar="FILE", help="send the key in this file")


def _parser() -> argparse.ArgumentParser:
    parents = (argparse.ArgumentParser(add_help=False) for _ in range(10))
    as_json, cached, recipe, adjusted, working, release, compared, encrypted, replacing, loading = parents
    as_json.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
    cached.add_argument("--cache-dir", metavar="DIR", help="folder or URL (default: $OPTIMIZE_CACHE_DIR or the user's)")
    recipe.add_argument("recipe", type=Path, metavar="RECIPE")
    release.add_argument("folder", metavar="DIR", help="an output folder, its URL, or an OCI layout that holds it")
    encrypted.add_argument("--decrypt", metavar="FILE", help="the key that `run --encrypt` was given")
    replacing.add_argument(
        "--unprotected", action="store_true", help="replace a signed or encrypted release with one that is not"
    )
    loading.add_argument("--key", metavar="KEY", help="first check that this public key signed it")
    loading.add_argument("--trust-code", action="store_true", help="with no --key, still run its `decode` function")
    loading.add_argument("--engine", metavar="ID", help="an engine's id or target, if there are several")
    loading.add_argument("--allow-unvalidated", action="store_true", help="run an engine whose gates were deferred")
    compared.add_argument("--baseline", metavar="DIR", help="also gate against this release, which is measured again")
    adjusted.add_argument(
        "--set", type=_assignment, action="append", default=[], metavar="KEY=VALUE", help="override a variable"
    )
    adjusted.add_argument(
        "--target",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        metavar="T",
        help="replace the targets",
    )
    working.add_argument("--jobs", "-j", type=_positive, metavar="N", help="steps at once (default: cores, up to 4)")

    parser = argparse.ArgumentParser(
        prog="optimize",
        description="Turn a trained model into a validated serving engine.",
        epilog=_EXITS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add(name: str, summary: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, parents=parents)

    init = add("init", "write a recipe for a model", cached)
    kinds = "a file, a folder, net.py:build, hf://org/name or timm://name. Several are `stages`, in this order"
    init.add_argument("models", nargs="+", metavar="MODEL", help=kinds)
    init.add_argument("--data", type=Path, metavar="DIR", help="images, audio, arrays, text or a loader")
    init.add_argument("--label", metavar="COLUMN", help="the column of the data's table that holds its labels")
    init.add_argument("--target", default="onnxruntime-cpu", metavar="T", help="default: %(default)s")
    init.add_argument("--output", "-o", type=Path, default="recipe.yaml", metavar="FILE", help="default: %(default)s")
    init.add_argument("--force", action="store_true", help="replace the file if it exists")
    run = add("run", "run recipes and publish their engines", adjusted, cached, working, compared, replacing, as_json)
    run.add_argument("recipes", nargs="+", type=Path, metavar="RECIPE")
    run.add_argument("--out", metavar="DIR", help="a folder or URL (default: out/NAME). Several recipes go to DIR/NAME")
    run.add_argument("--sign", metavar="KEY", help="sign the release with this private key")
    run.add_argument("--encrypt", metavar="FILE", help="encrypt engines and samples with this key of 64 hex digits")
    run.add_argument(
        "--trust-code", action="store_true", help="run the baseline's `decode`, where it is not the recipe's"
    )
    run.add_argument("--junit", type=Path, metavar="FILE", help="write the gates as JUnit XML")
    run.add_argument("--summary", type=Path, metavar="FILE", help="write a Markdown summary")
    run.add_argument("--mlflow", metavar="URI", help="log the run to this MLflow tracking store")
    run.add_argument("--ray", metavar="ADDRESS", help="run the steps on this Ray cluster")
    run.add_argument("--rerun", action="append", default=[], metavar="STEP", help="run a step or pass even if cached")
    summary = "show the steps, what is cached, and why the rest would run"
    add("plan", summary, recipe, adjusted, compared, cached, as_json)
    summary = "rank the layers that lose accuracy, and print recipe lines that fix it"
    add("diagnose", summary, recipe, adjusted, cached, working)
    inspect = add("inspect", "show each layer's precision, as asked and as built", as_json)
    inspect.add_argument("path", type=Path, metavar="PATH", help="an ONNX file, a plan, an output folder or layer JSON")
    inspect.add_argument("--engine", metavar="ID", help="one engine of an output folder")
    inspect.add_argument("--model", type=Path, metavar="ONNX", help="the model that a plan or layer JSON came from")
    summary = "check an output folder against its manifest, and a server against the folder"
    verify = add("verify", summary, release, encrypted, replacing, adjusted, cached, as_json)
    verify.add_argument("--key", metavar="KEY", help="also check that this public key signed it")
    verify.add_argument("--run", action="store_true", help="also run its samples, or its deferred gates, on this host")
    verify.add_argument("--out", metavar="DIR", help="with --run, write the validated release here")
    verify.add_argument(
        "--trust-code", action="store_true", help="with no --key, still run its native code or `decode`"
    )
    _add_wire_options(verify)
    summary = "run a release on raw items, and print a line of JSON for each"
    predict = add("predict", summary, release, loading, encrypted)
    items = predict.add_argument("items", nargs="+", metavar="ITEM", help="a text, a file or a folder of files")
    # With nargs="*", argparse would refuse items that follow an option.
    items.required = False
    predict.add_argument(
        "--pair", nargs=2, action="append", metavar=("A", "B"), help="two texts as one item, such as query and passage"
    )
    predict.add_argument("--lines", metavar="FILE", help="read a text or a path from each line. - is standard input")
    predict.add_argument("--jsonl", metavar="FILE", help='read a JSON value from each line, such as ["A", "B"]')
    predict.add_argument(
        "--named", action="store_true", help="print each item with its result, as for a folder or video"
    )
    predict.add_argument("--keep-going", action="store_true", help="go on past bad items, and exit with 2 at the end")
    predict.add_argument(
        "--draw", type=Path, metavar="FOLDER", help="save each picture there, with its boxes and masks"
    )
    predict.add_argument("--batch-size", type=_positive, metavar="N", help="the most items that run together")
    predict.add_argument(
        "--top-k",
        type=_top_k,
        default=...,
        metavar="N",
        help="classes to give (default: 5), or tokens to sample among. Or `all`",
    )
    predict.add_argument("--prompt-name", metavar="NAME", help="put this prompt of an embedder's before each text")
    _add_generating_options(predict)
    summary = "serve releases over HTTP, to clients of Triton, OpenAI and Cohere"
    _add_serving_options(add("serve", summary, loading, encrypted))
    sign = add("sign", "sign an output folder's provenance, in a DSSE envelope", release)
    sign.add_argument("--key", required=True, metavar="KEY", help="an Ed25519 or ECDSA private key in PEM")
    add("attest", "print an output folder's in-toto statement with SLSA provenance", release)
    diff = add("diff", "say what changed between two output folders", as_json)
    diff.add_argument("first", metavar="A")
    diff.add_argument("second", metavar="B")
    doctor = add("doctor", "report this host's GPU and runtimes, and prove each target on a tiny model", as_json)
    doctor.add_argument("--target", action="append", default=[], metavar="T", help="exit with 3 unless it works")
    schema = add("schema", "print the JSON Schema of recipes or of manifests")
    schema.add_argument("document", nargs="?", choices=("recipe", "manifest"), default="recipe")
    cache = add("cache", "list or prune the cache", cached, as_json)
    cache.add_argument("action", nargs="?", choices=("list", "prune"), default="list")
    cache.add_argument("--max-size", metavar="SIZE", help="prune the least recently used down to this, such as 20G")
    cache.add_argument("--older-than", type=float, metavar="DAYS", help="prune what is unused so long (default: 30)")
    cache.add_argument("--all", action="store_true", help="prune everything")
    return parser


def _stop(*_: object) -> None:
    """Raise `KeyboardInterrupt` once. A second signal would interrupt ending the workers and releasing the locks."""
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows is not UTF-8, and a name may hold any character.
        sys.stdout.reconfigure(errors="backslashreplace")
    with redirect_stdout(PrintableStream(sys.stdout)), redirect_stderr(PrintableStream(sys.stderr)):
        return _run_command(argv)


def _run_command(argv: Sequence[str] | None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.version:
        from optimizer.runtime import packages

        print(f"optimize {packages.installed(packages.DISTRIBUTION)}")
        return 0
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return 2
    for number in _STOPS:
        signal.signal(number, _stop)
    # Most of a cached run is imports, which leave no garbage to look for, on the way or at the end.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    # To look for its plugins, pydantic would read the metadata of every installed package, here and in each worker.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    try:
        import_module(f"optimizer.cli.commands.{arguments.command}").main(arguments)
        sys.stdout.flush()
    except OptimizeError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print(
            "Stopped." if arguments.command in ("predict", "serve") else "Stopped. Finished steps are cached.",
            file=sys.stderr,
        )
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        # Left to Python this would be exit code 1, which means a failed gate.
        if os.environ.get("OPTIMIZE_DEBUG"):
            raise
        print(f"error: {type(error).__name__}: {error}\n  Set OPTIMIZE_DEBUG=1 to see where.", file=sys.stderr)
        return 3
    return 0
