"""`optimize serve`: HTTP in front of the runtime's queues. It imports nothing of the compiler.

Only this module can be imported without the extra `serve`.
"""

from dataclasses import dataclass, field
from pathlib import Path

PACKAGES = ("starlette", "uvicorn", "httptools", "orjson", "python-multipart", "prometheus-client")


@dataclass(frozen=True)
class Limits:
    """Each is a flag of the command, which has the defaults."""

    # Of one request.
    body: int
    items: int
    # Of one item.
    pixels: int
    seconds: int
    # How many requests may wait for one model, those that it is working on included.
    queue: int

    @property
    def all_bodies(self) -> int:
        """The bytes of all requests under way. One of binary tensors may have them all."""
        return 8 * self.body

    @property
    def waiting_items(self) -> int:
        """For one model."""
        return 8 * self.items


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    limits: Limits
    # What `optimizer.load` is given for each release.
    engine: str | None = None
    public_key: Path | None = None
    decrypt: Path | None = None
    allow_unvalidated: bool = False
    trust_code: bool = False
    api_key: bytes | None = field(default=None, repr=False)
    # The user wants no key, and no other check of who calls.
    open_to_all: bool = False
