"""Who may call the server."""

import hmac
import ipaddress
import socket
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from optimizer.runtime import InputError, SetupError
from optimizer.server import ServerOptions
from optimizer.server.errors import HttpError


def bind(options: ServerOptions) -> socket.socket:
    """Return a socket that has the address, and takes no connection yet."""
    try:
        found = socket.getaddrinfo(options.host or None, options.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (ipaddress.ip_address(address[0]).is_loopback or options.api_key or options.open_to_all):
            raise InputError(
                f"--host {options.host} lets other machines call the server. "
                "Give it --api-key-file, or --no-api-key if anyone who reaches it may."
            )
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        place = f"{options.host}, port {options.port}"
        raise SetupError(f"the server cannot listen on {place} ({error.strerror}). Change --host or --port.") from error
    return bound


@lru_cache(16)
def _is_own_name(host: str, bound: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("", "localhost", bound) or ipaddress.ip_address(name).is_loopback
    return False


def authorise(headers: Headers, options: ServerOptions) -> None:
    if options.api_key:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), options.api_key):
            raise HttpError(
                401, "the API key is missing or wrong. Send `Authorization: Bearer KEY`.", "invalid_api_key"
            )
    elif not options.open_to_all:
        # A browser on this machine would let any site's page call loopback, under its own name or from its own origin.
        host, origin = headers.get("host", ""), headers.get("origin")
        if not _is_own_name(host, options.host) or (origin and origin.partition("://")[2] != host):
            raise HttpError(
                403,
                "with no API key, the server answers only calls to localhost, and no other site's page. "
                "Start it with --api-key-file or --no-api-key.",
            )
