"""timm: its evaluation transform and its model."""

from typing import Any

import torch

from optimizer.frameworks.judges import Case, Judge
from optimizer.frameworks.timm_hub import load_pretrained
from optimizer.runtime import Feed
from optimizer.runtime.preprocess.images import PIXELS
from optimizer.runtime.tasks.classification import Classification


def load(case: Case) -> Judge:
    module, config = load_pretrained(case.request)
    import timm

    transform, task = timm.data.create_transform(**config), case.processor.task
    mode = "L" if config["input_size"][0] == 1 else "RGB"

    def result(image: Any, feed: Feed) -> Any:
        with torch.no_grad():
            outputs = module.eval()(torch.tensor(feed[PIXELS])).numpy()
        return (task.activate(outputs) if isinstance(task, Classification) else outputs)[0]

    judged = task.name in ("classification", "regression", "embedding") and not getattr(task, "pooling", None)
    return Judge(lambda image: {PIXELS: transform(image.convert(mode))[None].numpy()}, result if judged else None)
