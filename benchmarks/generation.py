"""Models that generate, beside Transformers, onnxruntime-genai's builder and NNCF.

    python benchmarks/generation.py --data DIR --work DIR [tokens] [int4] [int4_gpt2] [nncf] [gpt2] [whisper]

Perplexity is on the first 16 windows of 256 tokens of wikitext2/test.txt. A rate is of 128 tokens after a prompt of 64.
`halves` is the perplexity that `llama-perplexity -c 256 --chunks 32` gives: on the second halves of 32 windows.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import measuring
import numpy as np
import yaml
from workloads import write_recipe

import optimizer
from calibration.graphs.session import Session
from optimizer.backends import timing
from optimizer.frameworks import onnx_file
from optimizer.frameworks.pytorch import tolerate_torchvision
from optimizer.runtime import generation
from optimizer.runtime.tensors import Signature, tensors_from_json

RECIPES = Path(__file__).parents[1] / "recipes"
SMOL, GPT2, T5, WHISPER = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "openai/whisper-tiny",
)
PROMPTS = ["The capital of France is", "translate English to German: The house is small.", "In 1969, the first"]
WINDOW, WINDOWS, PROMPT, NEW = 256, 16, 64, 128


def _transformers() -> Any:
    tolerate_torchvision()
    import transformers

    return transformers


def _windows(model: str, file: Path, count: int = WINDOWS) -> Any:
    ids = _transformers().AutoTokenizer.from_pretrained(model)(file.read_text()).input_ids
    return np.reshape(ids[: WINDOW * count], (count, 1, WINDOW))


def _feed(ids: Any, inputs: Signature) -> dict[str, Any]:
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.shape[1])[None]}
    for tensor in generation.cache_inputs(inputs):
        _, heads, _, size = tensor.shape or ()
        feed[tensor.name] = np.zeros((1, heads, 0, size if isinstance(size, int) else 64), tensor.dtype)
    return {tensor.name: feed[tensor.name] for tensor in inputs}


def _inputs(path: Path) -> Signature:
    return tensors_from_json(onnx_file.outline(path)["inputs"])


def _losses(logits_of: Callable[[Any], Any], windows: Any) -> Any:
    """Of each window's tokens after the first."""
    losses = []
    for ids in windows:
        logits = logits_of(ids)[0, :-1]
        top = logits.max(axis=1)
        total = np.log(np.exp(logits - top[:, None]).sum(axis=1)) + top
        losses.append(total - logits[np.arange(WINDOW - 1), ids[0, 1:]])
    return np.array(losses)


def _scored(tool: str, path: Path, windows: Any) -> dict[str, Any]:
    session, inputs = Session(path), _inputs(path)
    size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
    losses = _losses(lambda ids: session.run(_feed(ids, inputs))["logits"], windows)
    row = {"tool": tool, "mb": size / 1e6, "perplexity": float(np.exp(losses[:WINDOWS].mean()))}
    return row | ({"halves": float(np.exp(losses[:, WINDOW // 2 :].mean()))} if len(windows) > WINDOWS else {})


def _fp32(model: str, data: Path, work: Path) -> Path:
    source = (
        {"audio": data / "speech"} if model == WHISPER else {"text": data / "wikitext2/train.txt", "max_length": WINDOW}
    )
    recipe = work / model.partition("/")[2].replace(".", "-") / "fp32.yaml"
    write_recipe(
        recipe,
        model=f"hf://{model}",
        data={"validation": source | {"limit": 4}},
        passes=["simplify", "shapes", "build"],
    )
    measuring.optimize(recipe)
    return recipe


def _shipped(name: str, model: str, work: Path, variable: str) -> tuple[Path, dict[str, Any], int]:
    recipe = work / model.partition("/")[2].replace(".", "-") / name
    recipe.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(RECIPES / name, recipe)
    return recipe, *measuring.optimize(recipe, "--set", variable, "--jobs", 2)


def _variant(model: str, name: str, data: Path, work: Path, **int4: Any) -> Path:
    """The shipped INT4 recipe's engine with these options. It is scored here, so its own gate is small and open."""
    sets = yaml.safe_load((RECIPES / "smollm2-int4.yaml").read_text())["data"]
    sets["validation"]["limit"] = 4
    passes = ["simplify", "shapes", "calibrate", {"int4": int4}, "build", {"parity": {"within": "90%"}}]
    recipe = work / model.partition("/")[2].replace(".", "-") / f"{name}.yaml"
    write_recipe(recipe, vars={"text": data / "wikitext2"}, model=f"hf://{model}", data=sets, passes=passes)
    measuring.optimize(recipe)
    return measuring.engine_of(recipe).path


def _transcriber() -> Callable[[Path], str]:
    import soundfile

    hf = _transformers()
    model, processor = (
        hf.WhisperForConditionalGeneration.from_pretrained(WHISPER),
        hf.AutoProcessor.from_pretrained(WHISPER),
    )

    def transcribe(clip: Path) -> str:
        features = processor(soundfile.read(clip)[0], sampling_rate=16000, return_tensors="pt").input_features
        return str(processor.batch_decode(model.generate(features), skip_special_tokens=True)[0])

    return transcribe


def _completer(name: str) -> Callable[[str], str]:
    import torch

    hf = _transformers()
    kind = hf.AutoModelForSeq2SeqLM if name == T5 else hf.AutoModelForCausalLM
    model, tokenizer = kind.from_pretrained(name, dtype=torch.float32), hf.AutoTokenizer.from_pretrained(name)

    def complete(prompt: str) -> str:
        given = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**given, max_new_tokens=32, do_sample=False)[0]
        return str(tokenizer.decode(ids if name == T5 else ids[given.input_ids.shape[1] :], skip_special_tokens=True))

    return complete


def tokens(data: Path, work: Path) -> list[dict[str, Any]]:
    rows = []
    for model in (SMOL, GPT2, T5, WHISPER):
        items: list[Any] = sorted((data / "speech").glob("*.flac"))[:5] if model == WHISPER else PROMPTS
        wanted = list(map(_transcriber() if model == WHISPER else _completer(model), items))
        with optimizer.load(_fp32(model, data, work).with_suffix("")) as engine:
            got = engine.predict(items, max_new_tokens=None if model == WHISPER else 32)
        same = sum(ours.strip() == theirs.strip() for ours, theirs in zip(got, wanted, strict=True))
        rows.append({"model": model, "same": same, "of": len(items)})
    return rows


def _generating(folder: Path, prompt: Any, *, all_cores: bool = True) -> Callable[[], None]:
    import onnxruntime_genai as genai

    # Ours asks for this itself. The builder's would get half of the cores.
    config = genai.Config(str(folder))
    if all_cores:
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 0}}}}))
    model = genai.Model(config)

    def generate() -> None:
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(min_length=PROMPT + NEW, max_length=PROMPT + NEW)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()

    return generate


def int4(data: Path, work: Path) -> list[dict[str, Any]]:
    """Rates are in onnxruntime-genai, but for `through load`."""
    start = time.perf_counter()
    recipe, manifest, peak = _shipped("smollm2-int4.yaml", SMOL, work, f"text={data}/wikitext2")
    cost = {
        "seconds": time.perf_counter() - start,
        "steps": ", ".join(f"{s['pass']} {s['seconds']:.0f}" for s in manifest["steps"] if s["seconds"] > 20),
        "gib": peak / 2**30,
    }
    theirs, windows, ours = (
        recipe.parent / "genai",
        _windows(SMOL, data / "wikitext2/test.txt", 2 * WINDOWS),
        measuring.engine_of(recipe),
    )
    if not (theirs / "model.onnx").exists():
        words = [
            "-m",
            SMOL,
            "-o",
            theirs,
            "-p",
            "int4",
            "-e",
            "cpu",
            "-c",
            theirs / "cache",
            "--extra_options",
            "hf_token=false",
        ]
        builder = """import runpy, optimizer.frameworks.pytorch as ours
ours.tolerate_torchvision()
runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")"""
        subprocess.run([sys.executable, "-c", builder, *words], check=True, stdout=sys.stderr)
    paths = {
        "fp32": measuring.engine_of(_fp32(SMOL, data, work)).path,
        "optimize": ours.path,
        "max_8_bit: 22%": _variant(SMOL, "wide", data, work, max_8_bit="22%"),
        "no 8 bits or zero points": _variant(SMOL, "fast", data, work, max_8_bit=0, zero_points=False),
        "genai's builder": theirs / "model.onnx",
    }
    rows = [_scored(tool, path, windows) for tool, path in paths.items()]
    prompt = windows[0][:, :PROMPT]
    calls = [_generating(path.parent, prompt[0]) for path in paths.values()]
    rows += [{"tool": "the builder's, as its folder opens"}, {"tool": "through load"}]
    calls += [
        _generating(theirs, prompt[0], all_cores=False),
        ours.timed_call(ours.load(), _feed(prompt, ours.inputs), NEW),
    ]
    # Each is bound by the memory's bandwidth, which a shared host varies from second to second.
    times = timing.time_interleaved(list(map(timing.wall_clock, calls)), seconds=120, warmup=0)
    rows[1] |= cost
    return [row | {"tokens/s": NEW / median(own)} for row, own in zip(rows, times, strict=True)]


def int4_gpt2(data: Path, work: Path) -> list[dict[str, Any]]:
    paths = {"fp32": measuring.engine_of(_fp32(GPT2, data, work)).path, "int4": _variant(GPT2, "int4", data, work)}
    return [_scored(tool, path, _windows(GPT2, data / "wikitext2/test.txt")) for tool, path in paths.items()]


def nncf(data: Path, work: Path) -> list[dict[str, Any]]:
    """AWQ and scale estimation on our FP32 graph, in OpenVINO, with NNCF's default of 8 bits for the embedding."""
    os.environ.update(NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1")
    import nncf
    import openvino as ov

    path = measuring.engine_of(_fp32(SMOL, data, work)).path
    inputs, core = _inputs(path), ov.Core()
    samples = nncf.Dataset([_feed(ids, inputs) for ids in _windows(SMOL, data / "wikitext2/train.txt", 32)])
    settings = {"mode": nncf.CompressWeightsMode.INT4_SYM, "group_size": 64, "awq": True, "scale_estimation": True}
    model = nncf.compress_weights(core.read_model(path), dataset=samples, **settings)
    ov.save_model(model, work / "nncf.xml")
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    losses = _losses(lambda ids: compiled(_feed(ids, inputs))["logits"], _windows(SMOL, data / "wikitext2/test.txt"))
    perplexity = float(np.exp(losses.mean()))
    return [{"tool": "nncf", "mb": (work / "nncf.bin").stat().st_size / 1e6, "perplexity": perplexity}]


def gpt2(data: Path, work: Path) -> list[dict[str, Any]]:
    recipes = {
        "fp32": _fp32(GPT2, data, work),
        "int8": _shipped("gpt2-int8.yaml", GPT2, work, f"text={data}/wikitext2")[0],
    }
    windows = _windows(GPT2, data / "wikitext2/test.txt")
    return [_scored(tool, measuring.engine_of(recipe).path, windows) for tool, recipe in recipes.items()]


def whisper(data: Path, work: Path) -> list[dict[str, Any]]:
    """The error rates are on the clips that did not calibrate, and the times are for ten clips, one by one."""
    recipe, manifest, _ = _shipped("whisper-tiny.yaml", WHISPER, work, f"clips={data}/speech")
    engine, clips, transcribe = manifest["engines"][0], sorted((data / "speech").glob("*.flac"))[::7], _transcriber()
    with optimizer.load(recipe.with_suffix("")) as loaded:
        calls = [
            partial(lambda each: list(map(each, clips)), each)
            for each in (transcribe, lambda clip: loaded.predict([clip]))
        ]
        theirs, ours = map(median, timing.time_interleaved(list(map(timing.wall_clock, calls)), seconds=1, warmup=0))
    scores = {key: engine["metrics"][key] for key in ("wer", "reference_wer")}
    return [{"engine": engine["id"], **scores, "speed over Transformers": theirs / ours}]


def main() -> None:
    works = {work.__name__: work for work in (tokens, int4, int4_gpt2, nncf, gpt2, whisper)}
    given = measuring.arguments(__doc__, list(works)).parse_args()
    for name in given.models:
        rows = works[name](given.data.absolute(), given.work.absolute())
        print(f"\n{name}\n")
        measuring.print_table(rows)


if __name__ == "__main__":
    main()
