"""report.html in a real browser."""

import json

from playwright.sync_api import expect

from evoprune.pruning.report.comparing import compare_reports
from evoprune.pruning.report.page import ASSETS, write_page
from tests.browser import chromium, chromium_path, watched_page
from tests.compatibility.stored import read
from tests.support import needs

# Of each chart: the height that shows, once it has been drawn at its element's width.
HEIGHTS = """() => {
  const charts = [...document.querySelectorAll(".js-plotly-plot")];
  const boxes = charts.map((each) => each.querySelector(".main-svg").getBoundingClientRect());
  const drawn = charts.length && charts.every((each, index) => Math.abs(boxes[index].width - each.clientWidth) < 1);
  return drawn && charts.map((each, index) => Math.min(boxes[index].height, each.getBoundingClientRect().height));
}"""

LEGEND_IS_ABOVE = """(chart) => {
  const [legend, plot] = [".legend", ".nsewdrag"].map((each) => chart.querySelector(each).getBoundingClientRect());
  return legend.bottom <= plot.top + 2;
}"""


def missed_with_a_long_frontier():
    """Every point loses over four budgets, and the result is the last."""
    report = read("runs/search/report.json")
    report["verdict"] = "measured"
    report["spec"] |= {"budget": ["accuracy:0.01pt"], "name": "<b>net</b>"}
    first = report["frontier"][0]
    report["frontier"][:0] = [first | {"nonzero": 1000 - each} for each in range(30)]
    return report


def test_a_miss_looks_missed_and_the_charts_stay_in_view(tmp_path):
    needs(chromium_path(), "Chromium")
    report = missed_with_a_long_frontier()
    write_page(report, tmp_path / "report.html")
    with chromium() as browser:
        page, faults = watched_page(browser, viewport={"width": 1200, "height": 900})
        page.goto((tmp_path / "report.html").as_uri())
        heights = page.wait_for_function(HEIGHTS).json_value()
        assert len(heights) == 4 and min(heights) >= 180
        assert page.locator("h1").inner_text() == "<b>net</b> missed" and page.locator(".held").count() == 0
        assert page.locator("h2").all_text_contents()[:2] == ["Beside the dense model and plain int8", "Load it Copy"]

        loss = page.locator("[data-chart=loss]")
        traces, (low, high) = loss.evaluate("(chart) => [chart.data, chart.layout.yaxis.range]")
        assert all(low < y < high for trace in traces for y in trace["y"])
        assert (traces[-1]["name"], traces[-1]["marker"]["symbol"]) == ("result (misses)", "x")
        box = page.get_by_role("group", name="Frontier")
        outer, row = box.bounding_box(), box.locator("tr.result").bounding_box()
        assert outer["y"] < row["y"] <= outer["y"] + outer["height"] - row["height"] + 1

        for width, theme in ((320, "dark"), (1200, "light")):
            page.emulate_media(color_scheme=theme)
            page.set_viewport_size({"width": width, "height": 900})
            assert page.wait_for_function(HEIGHTS).json_value() == heights
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert page.locator("[data-chart=members]").evaluate(LEGEND_IS_ABOVE)

        copy = page.locator("#copy")
        copy.evaluate("(button) => new MutationObserver(() => (window.changed = true)).observe(button, {childList: 1})")
        copy.click()
        page.wait_for_function("() => window.changed")
        expect(copy).to_have_text("Copy", timeout=60_000)

        chart = compare_reports({"a": report, "b": read("runs/rounds/report.json")}).chart
        script = (ASSETS / "charts.js").read_text().replace("export ", "")
        element = 'document.querySelector("main").appendChild(document.createElement("div"))'
        page.evaluate(f"() => {{ {script}; drawComparison({element}, {json.dumps(chart)}); }}")
        assert page.wait_for_function(HEIGHTS).json_value() == [*heights, 340]
        assert page.locator("main > .js-plotly-plot .textpoint").all_text_contents() == ["1", "2"]
        assert faults == []
