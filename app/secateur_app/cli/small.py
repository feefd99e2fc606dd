"""The `secateur` command of the small distribution, which has neither engine nor service."""

import sys

from secateur_app import cli
from secateur_app.cli.exits import BAD_INPUT
from secateur_app.cli.terminal import say


def main() -> None:
    try:
        cli.main()
    except ModuleNotFoundError as error:
        fix = "use a service with --server, or install secateur in place of secateur-client"
        if sys.argv[1:2] == ["measure"]:
            fix = "run pip install onnxruntime"
        say(f"secateur: this needs {error.name}, which secateur-client leaves out; {fix}")
        sys.exit(BAD_INPUT)
