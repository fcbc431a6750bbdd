"""The `evoprune` command."""

import sys

from evoprune import _import


def main() -> None:
    try:
        cli = _import("service.cli.app")
    except ImportError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    cli.app(prog_name="evoprune")


if __name__ == "__main__":
    main()
