"""The `evoprune` command."""

from evoprune.service.cli.app import app


def main() -> None:
    app(prog_name="evoprune")


if __name__ == "__main__":
    main()
