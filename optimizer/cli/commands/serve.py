"""`optimize serve`"""

import gc
import logging
import warnings
from argparse import Namespace
from pathlib import Path

from optimizer.cli.api_keys import read_api_key
from optimizer.cli.terminal import warn
from optimizer.runtime import InputError, packages
from optimizer.server import PACKAGES, Limits, ServerOptions


def main(arguments: Namespace) -> None:
    packages.require([packages.Package(name, command='pip install ".[serve]"') for name in PACKAGES], "the server")
    from optimizer.server.app import serve

    if any("://" in folder for folder in arguments.folders):
        raise InputError("the server reads a release on this host, and no URL. Copy the release here, and name that.")
    limits = Limits(
        arguments.max_body * 2**20,
        arguments.max_items,
        arguments.max_pixels,
        arguments.max_seconds,
        arguments.max_queue,
    )
    options = ServerOptions(
        arguments.host,
        arguments.port,
        limits,
        engine=arguments.engine,
        public_key=arguments.key,
        decrypt=arguments.decrypt,
        allow_unvalidated=arguments.allow_unvalidated,
        trust_code=arguments.trust_code,
        api_key=arguments.api_key_file and read_api_key(arguments.api_key_file).encode(),
        open_to_all=arguments.no_api_key,
    )
    gc.set_threshold(10_000)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("optimizer.server").setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: warn(str(message))
    serve(list(map(Path, arguments.folders)), options)
