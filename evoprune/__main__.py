"""The `evoprune` command."""

import sys

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.cli.app import app
from evoprune.workers.lifeline import collect_garbage_less_often
from evoprune.workers.systems import check_system

_NOT_CLIENTS = ("demo", "check", "run", "serve", "scheduler", "keys", "owners")


def main() -> None:
    if (command := "".join(sys.argv[1:2])) in _NOT_CLIENTS:
        try:
            check_system(f"`evoprune {command}`")
        except SpecError as error:
            print(error, file=sys.stderr)
            sys.exit(2)
    collect_garbage_less_often()
    app(prog_name="evoprune")


if __name__ == "__main__":
    main()
