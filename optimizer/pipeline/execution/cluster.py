"""Runs steps on a Ray cluster. Each goes to a node that has what it needs, with its files, so no disk is shared."""

import logging
import os
import signal
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from optimizer.core.storage import remote
from optimizer.core.system import tools
from optimizer.pipeline.execution import transfer
from optimizer.pipeline.execution.executor import Job, LocalExecutor, Outcome
from optimizer.pipeline.planning import node_assignment
from optimizer.pipeline.planning.steps import Step
from optimizer.recipe import registry
from optimizer.recipe.parse import Recipe
from optimizer.runtime import SetupError, StepError, digests
from optimizer.runtime.packages import DISTRIBUTION

_ATTEMPTS = 3
_IN_FLIGHT = 64
_PROBE_SECONDS = 120


def _connect(address: str) -> Any:
    tools.require(["ray"], "--ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    name, _, port = address.removeprefix("ray://").rpartition(":")
    on_stop = signal.getsignal(signal.SIGTERM)
    try:
        # Ray itself would keep trying for many minutes, or start a cluster of its own.
        if address != "auto":
            socket.create_connection((name.strip("[]"), int(port)), timeout=10).close()
        import ray

        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, ignore_reinit_error=True)
    except (OSError, ValueError, RuntimeError) as error:
        problem = f"no cluster answers at {address} ({remote.cause(error)})"
        raise SetupError(f"--ray: {problem}. Give the head's HOST:PORT, or `auto`.") from error
    # Ray sets a handler of its own, which exits with 15 and no message.
    if on_stop not in (None, signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, on_stop)
    return ray


def _pin_to(nodes: tuple[str, ...]) -> dict[str, Any]:
    return {"label_selector": {"ray.io/node-id": f"in({','.join(nodes)})"}, "max_retries": 0}


class RayExecutor:
    """Steps that read files which no list names, as a model's or a loader's code does, stay with the local executor."""

    def __init__(self, address: str, local: LocalExecutor) -> None:
        self._local, self.jobs, self._ray = local, local.jobs, _connect(address)
        self._steps, self._shards = ThreadPoolExecutor(_IN_FLIGHT), ThreadPoolExecutor(_IN_FLIGHT)
        self._sent: dict[tuple[Path, str], Any] = {}
        self._cancelled: set[Path] = set()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._run_packed = self._ray.remote(transfer.run_packed)
        probe = self._ray.remote(max_calls=1, num_cpus=0)(node_assignment.probe)
        working = {n["NodeID"]: n["Resources"] for n in self._ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
        try:
            asked = [probe.options(**_pin_to((node,))).remote(node, has) for node, has in working.items()]
            self._nodes = self._ray.get(asked, timeout=_PROBE_SECONDS)
        except self._ray.exceptions.RayError as error:
            self.close()
            cause = str(error).strip().rpartition("\n")[2]
            raise SetupError(f"--ray: a node cannot run optimize ({cause}). Install {DISTRIBUTION} on each.") from error

    def place(self, recipe: Recipe) -> dict[str, Step]:
        return node_assignment.place(recipe, self._nodes)

    def submit(self, job: Job) -> Future[Outcome]:
        if job.demand is None:
            return self._local.submit(job)
        divisible = registry.get(job.name).merge is not None and len(job.demand.nodes) > 1
        return self._steps.submit(self._run_sharded if divisible else self._run, job)

    def cancel(self, job: Job) -> None:
        self._cancelled.add(job.log)
        self._local.cancel(job)

    def _run_sharded(self, job: Job) -> Outcome:
        assert job.demand is not None
        count, home = len(job.demand.nodes), job.context.workspace
        parts = [home.with_name(f"{home.name}-{index}") for index in range(count)]
        shards = [replace(job.context, workspace=part, shard=(index, count)) for index, part in enumerate(parts)]
        outcomes = list(self._shards.map(self._run, (replace(job, context=context) for context in shards)))
        if failed := next((outcome for outcome in outcomes if outcome.error), None):
            return failed
        reusable = all(outcome.context.reusable for outcome in outcomes)
        merged = self._local.submit(replace(job, context=replace(job.context, parts=parts, reusable=reusable))).result()
        return replace(merged, seconds=merged.seconds + max(outcome.seconds for outcome in outcomes))

    def _send(self, path: Path, job: Job) -> Any:
        """Return the Ray object that holds `path`. It is sent once, unless it has been written to since."""
        files = transfer.files_to_send(path, job)
        name = path, digests.of_value([[str(file), digests.stamp(file)] for file in files])
        with self._lock:
            if name not in self._sent:
                self._sent[name] = self._ray.put(transfer.read_files(path, files))
            return self._sent[name]

    def _run(self, job: Job) -> Outcome:
        assert job.demand is not None
        packed, paths = transfer.pack(job)
        needs = {"num_cpus": job.demand.cpus, "num_gpus": int(job.demand.gpu), "scheduling_strategy": "SPREAD"}
        trouble = ""
        for _ in range(_ATTEMPTS):
            try:
                sent = [self._send(path, job) for path in paths]
                task = self._run_packed.options(**needs, **_pin_to(job.demand.nodes)).remote(packed, *sent)
                while not self._ray.wait([task], timeout=2)[0]:
                    if job.log in self._cancelled or self._closed.is_set():
                        self._ray.cancel(task, force=True)
                        return Outcome(job.context, 0, StepError("the run was stopped."), cancelled=True)
                    alive = {node["NodeID"] for node in self._ray.nodes() if node["Alive"]}
                    if alive.isdisjoint(job.demand.nodes):
                        self._ray.cancel(task, force=True)
                        return Outcome(job.context, 0, StepError("every node that could run it has left the cluster."))
                return transfer.receive(job, self._ray.get(task))
            except self._ray.exceptions.RayError as error:
                trouble = str(error).strip().partition("\n")[0]
                with job.log.open("a", encoding="utf-8") as log:
                    print(f"Ray lost this step: {error}", file=log)
        return Outcome(job.context, 0, StepError(f"Ray lost it {_ATTEMPTS} times ({trouble})."))

    def close(self) -> None:
        self._closed.set()
        self._local.close()
        for pool in (self._shards, self._steps):
            pool.shutdown(cancel_futures=True)
        self._sent.clear()
        with suppress(Exception):
            self._ray.shutdown()
