"""The `evoprune` command."""

from evoprune.service.cli.app import app
from evoprune.workers.lifeline import collect_garbage_less_often


def main() -> None:
    collect_garbage_less_often()
    app(prog_name="evoprune")


if __name__ == "__main__":
    main()
