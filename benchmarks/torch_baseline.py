"""Times one architecture in PyTorch FP16, eager and compiled, when asked on standard input by gpu.py.

It imports nothing from this project, so it can run in another environment. Weights are random, which takes as long.
A request is `WAY BATCH COUNT`, and the answer is a JSON list of seconds on the device.
"""

import itertools
import json
import sys

import torch


def build(name: str) -> tuple[torch.nn.Module, dict[int, tuple[torch.Tensor, ...]]]:
    import timm
    import transformers

    if name == "distilbert":
        model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
        return model, {n: (torch.randint(999, (n, 64)).cuda(), torch.ones(n, 64).long().cuda()) for n in (1, 32)}
    model = timm.create_model({"vit": "vit_base_patch16_224"}.get(name, name)).to(memory_format=torch.channels_last)
    images = {n: torch.randn(n, 3, 224, 224).half().cuda().to(memory_format=torch.channels_last) for n in (1, 32)}
    return model, {n: (batch,) for n, batch in images.items()}


@torch.inference_mode()
def main() -> None:
    torch.backends.cudnn.benchmark = True
    model, inputs = build(sys.argv[1])
    model = model.eval().half().cuda()
    ways = {"eager": model} | {
        way: torch.compile(model, dynamic=False, mode=mode)
        for way, mode in (("compile", "default"), ("compile+graphs", "reduce-overhead"))
    }
    for tensor in itertools.chain(*inputs.values()):
        torch._dynamo.mark_static_address(tensor)
    for run, batch, _ in itertools.product(ways.values(), inputs.values(), range(3)):
        run(*batch)
    print("ready", flush=True)
    for line in sys.stdin:
        way, size, count = line.split()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(int(count) + 1)]
        for event in events:
            ways[way](*inputs[int(size)])
            event.record()
        torch.cuda.synchronize()
        print(json.dumps([start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]), flush=True)


if __name__ == "__main__":
    main()
