"""Each kernel's time from ONNX Runtime's profiler, under the name of the node that it came from."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.cost import COMPUTE
from optimizer.backends.timing import LayerTime
from optimizer.runtime import Feed
from optimizer.runtime.engines.onnxruntime import start_session

_WARMUP = 2
# What the runtime appends to the name of a node, or of its output, as it fuses it or changes its layout.
_APPENDED = re.compile(r"(_token_\d+|_nchwc|_quant|/[A-Za-z]+Fusion/?|/duplicated)$")
_FUSED_AFTER = (
    "Add",
    "Relu",
    "Clip",
    "LeakyRelu",
    "Sigmoid",
    "Tanh",
    "HardSigmoid",
    "HardSwish",
    "Mul",
    "BatchNormalization",
)


def _source_nodes(kernel: str, named: Mapping[str, ir.Node], written: Mapping[str, ir.Node]) -> list[str]:
    by_output = "_nchwc" in kernel
    while kernel not in named and _APPENDED.search(kernel):
        kernel = _APPENDED.sub("", kernel)
    node = written.get(kernel) if by_output else named.get(kernel.removeprefix("fused ")) or written.get(kernel)
    found = [node] if node else []
    # A blocked convolution is named after the last tensor that it writes.
    while by_output and found and found[0].op_type in _FUSED_AFTER and (sources := found[0].predecessors()):
        found.insert(0, next((source for source in sources if source.op_type in COMPUTE), sources[0]))
    return list(map(graph.name_of, found))


def layer_times(
    path: Path, options: Any, cuda: dict[str, Any] | None, feed: Feed, runs: int, merged: Mapping[str, Sequence[str]]
) -> list[LayerTime]:
    """Return each node's time. On a GPU it is that of the kernels that it launched, where those can be traced."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = start_session(path, options, cuda)
        for _ in range(_WARMUP + runs):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    kinds: dict[str, str] = {}
    on_host, on_device = defaultdict(list), defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            kinds[event["name"]] = event["args"]["op_name"]
            on_host[event["name"]].append(event["dur"])
        elif event["cat"] == "Kernel":
            on_device[event["args"].get("parent_name")].append(event["dur"])
    nodes = list(graph.load(path).graph.all_nodes())
    named, written = {graph.name_of(n): n for n in nodes}, {graph.name_of(v): n for n in nodes for v in n.outputs}
    found = []
    for event, times in on_host.items():
        name = event.removesuffix("_kernel_time")
        launched = on_device[event][len(on_device[event]) * _WARMUP // (_WARMUP + runs) :]
        microseconds = sum(launched) / runs if launched else median(times[-runs:]) * len(times) / (_WARMUP + runs)
        sources = [source for node in _source_nodes(name, named, written) for source in merged.get(node, [node])]
        found.append(LayerTime(name=name, kind=kinds[event], nodes=sources, ms=microseconds / 1000))
    return found
