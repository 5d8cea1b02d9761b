"""`load`: runs a data set's loader once a run, and keeps its samples for every step that reads them."""

from optimizer.api import Context, Pass
from optimizer.data.loader import Loader


def run(options: Loader, context: Context) -> None:
    options.stage(context.output("samples"), context.folder)
    context.reusable = options.cache


PASS = Pass(
    Loader, run, gives=("samples",), unkeyed=("label", "group", "batch_size", "seed"), isolated=True, internal=True
)
