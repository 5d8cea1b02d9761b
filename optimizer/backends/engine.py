"""A built engine as passes see it: the runtime's `Engine`, with its whole description, its target and its timing."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from optimizer.backends.description import EngineDescription
from optimizer.backends.timing import Timer
from optimizer.core.system.targets import Target
from optimizer.runtime import Feed, digests, np
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.engines.runners import load_runner
from optimizer.runtime.files import META
from optimizer.runtime.generation import MASK

TIMED_TOKENS = 32
PARSED = "parsed.onnx"


def runtime_files(folder: Path) -> list[Path]:
    """Return the files that serving needs, without the graphs and scales that lie beside them for other tools."""
    return [path for path in digests.files_in(folder) if not path.name.startswith(("calibration.", PARSED))]


class BuiltEngine(Engine):
    @cached_property
    def description(self) -> EngineDescription:
        return EngineDescription.model_validate(self.stored)

    @property
    def files(self) -> list[Path]:
        """The files that serving it needs."""
        return [path for path in runtime_files(self.folder) if path.name != META]

    @property
    def has_native_code(self) -> bool:
        """Whether loading it runs machine code that came with it."""
        return any(each.settings.get(key) for each in (self, *self.stages) for key in each.definition.native_settings)

    @property
    def target(self) -> Target:
        # Only an entry of a manifest has the target's name.
        name = self.stored.get("target") or self.backend
        return Target(name, self.backend, gpu=self.settings.get("gpu"), device=self.settings.get("device"))

    def load(self) -> Runner:
        return load_runner(self)

    def batched_runner(self, runner: Runner) -> Callable[[Feed], Feed]:
        """Return a function that runs batches of any size, split or padded as the engine needs."""
        return self.description.batched_runner(runner, self.profiles)

    def timed_call(self, runner: Runner, feed: Feed, tokens: int = TIMED_TOKENS) -> Callable[[], object]:
        """Return the work whose time counts: one call, or generating so many tokens."""
        if self.generation is None:
            return partial(runner.run, feed)
        decoder = self.description.decoder(runner, self.profiles)
        feed = feed | {MASK: np.ones_like(feed[MASK])} if MASK in feed else feed
        return lambda: len(decoder.write_exactly(feed, tokens)[0])

    def device_timer(self, runner: Runner, feed: Feed) -> Timer | None:
        return None if self.generation else runner.device_timer(feed)
