"""What the default bound costs beside the plain estimate: python -m benchmarks.defaults WORKLOADS

The small workloads go through `evoprune run`. Each result is then loaded by its own load.py, and scored here.
"""

import argparse
import json
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.jobs import ESTIMATE, run_once, spread
from benchmarks.records import Record, RunLog, comma_separated, markdown_table
from benchmarks.train import ensure_trained
from benchmarks.workloads import BUDGETS, DEFAULT_CACHE, Workload, open_workload
from evoprune.pruning.spec.job import DEFAULT_CONFIDENCE

_FORMS = {"compression": "{:.1f}x", "test_loss": "{:.2f}", "seconds": "{:.0f}"}
_COLUMNS = [
    "workload",
    "budget",
    "confidence",
    "compression",
    "test loss",
    "seconds",
    "over the estimate's compression",
]


def default_confidence(python: str) -> float:
    """Of the evoprune that this interpreter has. A release with no default bound gives the estimate."""
    code = "import evoprune, json; print(json.dumps(evoprune.JobSpec.model_fields['confidence'].default))"
    try:
        answer = subprocess.run([python, "-P", "-c", code], stdout=subprocess.PIPE, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit(f"--python: '{python}' cannot import evoprune. Give a checkout's .venv/bin/python.") from None
    return json.loads(answer) or ESTIMATE


def measure(workload: Workload, flags: list[str], python: str) -> Record:
    ensure_trained(workload)
    run = run_once(workload, BUDGETS[workload.name], flags, python)
    return {
        "compression": run.compression,
        "test_loss": run.test_loss,
        "seconds": run.seconds,
        "verdict": run.report["verdict"],
    }


def table_rows(name: str, runs: dict[float, list[Record]]) -> list[list[str]]:
    """`runs` has, for each confidence, one run for each seed. A ratio is between runs of one seed."""
    rows = []
    for confidence, own in runs.items():
        cells = [spread([run[figure] for run in own], form) for figure, form in _FORMS.items()]
        ratio = ""
        if confidence != ESTIMATE and ESTIMATE in runs:
            pairs = zip(own, runs[ESTIMATE], strict=True)
            ratio = spread([bound["compression"] / estimate["compression"] for bound, estimate in pairs], "{:.2f}")
        rows.append([name, f"`{BUDGETS[name]}`", f"{confidence:g}", *cells, ratio])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORKLOADS")
    parser.add_argument("--seeds", type=comma_separated(int), default=[0, 1, 2], help="default: 0,1,2")
    parser.add_argument(
        "--workloads", type=comma_separated(str, BUDGETS), default=list(BUDGETS), help=f"default: {','.join(BUDGETS)}"
    )
    parser.add_argument(
        "--confidence",
        type=comma_separated(float),
        default=[ESTIMATE, DEFAULT_CONFIDENCE],
        help=f"default: {ESTIMATE},{DEFAULT_CONFIDENCE}",
    )
    parser.add_argument("--python", default=sys.executable, help="another checkout's, to compare releases")
    parser.add_argument("--flags", type=shlex.split, default=[], help="for every job, as in --flags='--workers=1'")
    parser.add_argument("--log", type=Path, help="each run is added to this file, and those in it are not repeated")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="where array files and models are kept")
    options = parser.parse_args()

    python = str(Path(options.python).absolute())  # Not resolved: a virtual environment's interpreter is a link.
    log, default, rows = RunLog(options.log), default_confidence(python), []
    for name in options.workloads:
        workload = open_workload(name, options.folder, options.cache)
        runs: dict[float, list[Record]] = {confidence: [] for confidence in options.confidence}
        for seed in options.seeds:
            for confidence in runs:
                flags = [f"--seed={seed}", *options.flags]
                if confidence != default:
                    flags.append(f"--confidence={confidence}")
                settings = {"workload": name, "confidence": confidence, "seed": seed}
                settings |= {"python": python, "flags": options.flags}
                runs[confidence].append(log.figures(settings, partial(measure, workload, flags, python)))
        rows += table_rows(name, runs)
    print(markdown_table(_COLUMNS, rows))


if __name__ == "__main__":
    main()
