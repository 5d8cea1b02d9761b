"""`optimize schema`"""

from __future__ import annotations

from argparse import Namespace

from optimizer.commands.terminal import print_json
from optimizer.recipe.schema import json_schema


def main(arguments: Namespace) -> None:
    print_json(json_schema())
