"""`load`: runs a data set's loader once, and keeps its samples for every step that reads them."""

from __future__ import annotations

from optimizer.api import Context, Pass
from optimizer.data.loader import Loader


def run(options: Loader, context: Context) -> None:
    context.discovered |= options.store(context.output("samples"), context.folder)


PASS = Pass(
    Loader, run, gives=("samples",), unkeyed=("label", "group", "batch_size", "seed"), isolated=True, internal=True
)
