"""`replay`: a published engine's outputs on this host, for `optimize verify --run`."""

from optimizer.api import Context, Options, Pass
from optimizer.core.tensors import arrays, feeds


def run(options: Options, context: Context) -> None:
    engine = context.inputs["engine"].engine
    if samples := context.facts["samples"]:
        feed = next(arrays.read(samples))
    else:
        feed = feeds.typical_feed(next(feeds.trial_feeds(engine.inputs)), engine.inputs, engine.profiles)
    with context.open_engine() as run_engine, arrays.writing(context.output("outputs") / "outputs") as write:
        write(run_engine(feed))


PASS = Pass(Options, run, takes=("engine",), gives=("outputs",), internal=True)
