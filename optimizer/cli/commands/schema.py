"""`optimize schema`"""

from argparse import Namespace

from optimizer.cli.terminal import print_json
from optimizer.recipe import schema as recipe
from optimizer.release import manifest


def main(arguments: Namespace) -> None:
    print_json(recipe.json_schema() if arguments.document == "recipe" else manifest.json_schema())
