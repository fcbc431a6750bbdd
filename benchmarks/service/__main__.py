"""The service under failures and load. It needs PostgreSQL and SeaweedFS installed, unless given --on sqlite."""

import argparse
from contextlib import ExitStack

from benchmarks.backends import postgresql, seaweedfs
from benchmarks.service.failures import kills
from benchmarks.service.granting import granting
from benchmarks.service.load import fuzzing, listing, polling, starting, streaming


def main() -> None:
    benchmarks = {each.__name__: each for each in (listing, polling, streaming, starting, fuzzing, granting, kills)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--on", nargs="+", choices=["sqlite", "postgresql"], default=["sqlite", "postgresql"])
    options = parser.parse_args()
    for name in options.only:
        for database in options.on:
            with ExitStack() as stack:
                variables: dict[str, str] = {}
                if database == "postgresql":
                    variables = stack.enter_context(seaweedfs()) | {"EVOPRUNE_STORE_URL": "s3://evoprune"}
                    variables["EVOPRUNE_DATABASE_URL"] = stack.enter_context(postgresql())()
                print(f"{name}, {database}: {benchmarks[name](variables)}", flush=True)


if __name__ == "__main__":
    main()
