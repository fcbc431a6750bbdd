"""`evoprune compare`"""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from evoprune.pruning.export.artifacts import REPORT
from evoprune.pruning.report.comparing import Comparison, check_count, compare_reports
from evoprune.pruning.report.wording import Report
from evoprune.pruning.spec.errors import SpecError
from evoprune.service.cli.exits import plain_errors
from evoprune.service.cli.remote import ApiKey, AsJson, Server, connected
from evoprune.service.cli.summary import grid
from evoprune.service.cli.terminal import console, text
from evoprune.service.cli.text_chart import chart_lines

_JOB_ID = re.compile(r"job_[0-9a-zA-Z]+")
_SOURCES_HELP = f"Two or more: ids of jobs on a server, folders of results, or {REPORT} files."


def compare(
    sources: Annotated[list[str], typer.Argument(metavar="RESULT...", help=_SOURCES_HELP)],
    server: Server = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show several results in one table and one chart."""
    sources = list(dict.fromkeys(sources))
    job_ids = [each for each in sources if _JOB_ID.fullmatch(each) and not Path(each).exists()]
    with plain_errors(as_json):
        check_count(len(sources))
        reports = {each: _read(each) for each in sources if each not in job_ids}
    if job_ids:
        with connected(server, api_key, as_json) as client:
            for job_id in job_ids:
                job = client.status(job_id)
                if job.report is None:
                    raise SpecError(job.why_not_compared)
                reports[job_id] = job.report
    with plain_errors(as_json):
        comparison = compare_reports({each: reports[each] for each in sources})
        if as_json:
            print(json.dumps(asdict(comparison), indent=2))
        else:
            _print(comparison)


def _read(source: str) -> Report:
    path = Path(source).expanduser()
    if not path.exists():
        raise SpecError(f"'{source}' is no folder, file or job's id. Check the path, or list ids with `evoprune jobs`.")
    if path.is_dir() and not (path := path / REPORT).exists():
        raise SpecError(f"'{source}' holds no {REPORT}. Give the --out folder of a job that has finished.")
    try:
        report = json.loads(path.read_text(encoding="utf-8"))
        if report["format"] <= 1:
            compare_reports({"it": report, "itself": report})  # so that a fault is put down to its file
            return report
    except OSError as error:
        raise SpecError(f"'{path}' cannot be read ({error.strerror}). Check its permissions.") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise SpecError(
            f"'{path}' is not a job's whole report. Give a {REPORT}, or the folder that holds it."
        ) from None
    raise SpecError(f"'{path}' is of format {report['format']}, from a newer evoprune. Upgrade this one.")


def _print(comparison: Comparison) -> None:
    """The goals stand below the chart, so that the table fits 80 columns."""
    screen, table = console(), comparison.table
    goal = table.columns.index("goal")
    columns, *rows = (row[:goal] + row[goal + 1 :] for row in (table.columns, *table.rows))
    screen.print(grid(replace(table, columns=columns, rows=rows)), "")
    for line in chart_lines(comparison.chart, screen.width):
        screen.print(text(line), soft_wrap=True)
    screen.print()
    for point, row in zip(comparison.chart["points"], table.rows, strict=True):
        screen.print(text(f"{point['number']}: {point['source']} ({row[goal]})"), soft_wrap=True)
    for note in comparison.notes:
        screen.print(text(note, "yellow"))
