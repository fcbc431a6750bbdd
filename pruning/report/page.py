"""report.html: the summary and its charts in one file that needs no network."""

import base64
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, StrictUndefined, Template

from evoprune.pruning.report.summary import summarize
from evoprune.pruning.report.wording import Report

ASSETS = Path(__file__).with_name("assets")


def plotly_script() -> Path:
    """The script that the plotly package ships. Importing the package would only take time."""
    spec = find_spec("plotly")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def write_page(report: Report, path: Path) -> None:
    """Into the folder that holds the job's other files."""
    others = [each.relative_to(path.parent).as_posix() for each in path.parent.rglob("*") if each.is_file()]
    summary = summarize(report, [*others, path.name])
    path.write_bytes(_template().render(summary=summary, report=report).encode(errors="replace"))


@cache
def _template() -> Template:
    source, style, charts, own = (
        (ASSETS / name).read_text(encoding="utf-8") for name in ("report.html", "look.css", "charts.js", "report.js")
    )
    scripts = {"plotly": plotly_script().read_text(encoding="utf-8"), "script": charts + own}
    hashes = [base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts.values()]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source, {**scripts, "style": style, "hashes": hashes})
