// A job's charts, for the dashboard and for report.html. pruning/report/charts.py and comparing.py make the data.

const FACTORS = [1, 10, 100, 1000, 10000].flatMap((power) => [power, 2 * power, 5 * power]);
const HEIGHT = 300;
const dark = matchMedia("(prefers-color-scheme: dark)");
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Plotly reads tags and entities in its labels. Users' names go through here, and never into a template. */
const asText = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

function axis(title, more) {
  const lines = { gridcolor: colour("line"), zerolinecolor: colour("faint") };
  return { title: { text: title, standoff: 10 }, ticklabelstandoff: 6, automargin: true, fixedrange: true, ...lines, ...more };
}

function members({ history }, width) {
  if (!history.length) return "The members appear with the first generation.";
  const starts = new Map(); // Rounds follow each other along the axis.
  let end = 0;
  const x = history.map(({ round, generation }) => {
    if (!starts.has(round)) starts.set(round, end);
    return (end = starts.get(round) + generation);
  });
  const colours = colour("members").split(" ");
  const count = history[0].member_fitness.length;
  const traces = Array.from({ length: count }, (_, member) => {
    const rows = history.flatMap((row, index) => {
      const point = { ...row, x: x[index], y: row.member_fitness[member] };
      return index && history[index - 1].round !== row.round ? [{ x: null, y: null }, point] : [point];
    });
    return {
      name: `member ${member}`,
      x: rows.map((row) => row.x),
      y: rows.map((row) => row.y),
      customdata: rows.map((row) => [row.round, row.generation]),
      hovertemplate: "round %{customdata[0]}, generation %{customdata[1]}: %{y:.4g}",
      mode: history.length < 8 * starts.size ? "lines+markers" : "lines",
      line: { shape: "hv", width: 2, color: colours[member % colours.length] },
      showlegend: count <= colours.length,
    };
  });
  const rounds = starts.size > 1 ? [...starts] : [];
  const layout = {
    xaxis: axis(rounds.length ? "generation, over all rounds" : "generation", { showgrid: false, dtick: end < 8 ? 1 : undefined }),
    yaxis: axis("best fitness (lower is better)", { zeroline: false }),
    shapes: rounds.map(([, at]) => ({ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line: { width: 1, dash: "dot", color: colour("faint") } })),
    annotations: rounds.map(([round, at]) => ({ text: `${110 * rounds.length < width ? "round " : ""}${round}`, x: at, xanchor: "left", yref: "paper", y: 1, showarrow: false })),
  };
  return { traces, layout };
}

/** Only a result that held its budget is a green star. */
function resultMarker(outcome) {
  const [symbol, size, tone] = { held: ["star", 17, "good"], missed: ["x", 14, "bad"], unchanged: ["square", 11, "warn"], measured: ["hexagram", 16, "accent"] }[outcome];
  return { symbol, size, color: colour(tone) };
}

/** Axes that take in these sizes, these losses and the budget. */
function lossLayout({ size, loss: { budget, title } }, sizes, losses) {
  const wide = Math.max(...sizes) > 6 * Math.min(...sizes);
  const [low, high] = [Math.min(0, ...losses), Math.max(budget ?? 0, ...losses)];
  const room = 0.12 * (high - low) || 1;
  const drawn = budget === null ? [] : [budget];
  return {
    xaxis: axis(size.title, wide ? { type: "log", tickvals: FACTORS, ticktext: FACTORS.map((each) => `${each}x`) } : { ticksuffix: "x" }),
    yaxis: axis(title, { range: [low - room / 2, high + room] }),
    shapes: drawn.map((y) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: colour("bad"), dash: "dash", width: 1.5 } })),
    annotations: drawn.map((y) => ({ text: "budget", xref: "paper", x: 0, y, xanchor: "left", yanchor: "bottom", showarrow: false, font: { color: colour("bad") } })),
    showlegend: true,
  };
}

function loss({ plan, points }) {
  if (!plan || !points.length) return "Points appear as candidates are measured against the budget.";
  const { size, loss: { budget } } = plan;
  const kinds = {
    estimate: ["early estimate", "markers", { symbol: "circle-open", size: 8, color: colour("faint") }],
    search: ["search data", "lines+markers", { size: 6, color: colour("faint") }],
    holdout: [points.some((point) => point.misses) ? "held out (✖ misses)" : "held out", "lines+markers", { size: 8, color: colour("accent") }],
    rule: ["best rule", "markers", { symbol: "diamond", size: 11, color: colour("warn") }],
    result: points.some((point) => point.kind === "result" && point.misses)
      ? ["result (misses)", "markers", resultMarker("missed")]
      : ["result", "markers", resultMarker(budget === null ? "measured" : "held")],
  };
  const factor = (point) => point.size ?? size.whole / (size.fixed + point.cost);
  const traces = Object.entries(kinds).flatMap(([kind, [name, mode, marker]]) => {
    const own = points.filter((point) => point.kind === kind).sort((a, b) => b.cost - a.cost);
    // A checkpoint below the line may still miss: on the search data, by another budget, or by its bound.
    if (kind === "holdout") marker.symbol = own.map((point) => (point.misses ? "x" : "circle"));
    const text = own.map((point) => (point.misses ? ", misses" : ""));
    const trace = { name, mode, marker, text, line: { width: 1.5, color: marker.color }, hovertemplate: "%{x:.3~r}x: %{y:.3~r}%{text}" };
    return own.length ? [{ ...trace, x: own.map(factor), y: own.map((point) => point.loss) }] : [];
  });
  // A wild early estimate would flatten all that matters, once there is something nearer to the budget.
  const isNear = (point) => !budget || point.loss < 4 * budget;
  const inView = points.some(isNear) ? points.filter((point) => point.kind !== "estimate" || isNear(point)) : points;
  return { traces, layout: lossLayout(plan, points.map(factor), inView.map((point) => point.loss)) };
}

function comparison(chart) {
  const points = chart.points.filter((point) => point.loss !== null);
  if (!points.length) return "These jobs share no metric, so there is nothing to draw.";
  const traces = [...new Set(points.map((point) => point.outcome))].map((outcome) => {
    const own = points.filter((point) => point.outcome === outcome);
    return {
      name: outcome,
      x: own.map((point) => point.size),
      y: own.map((point) => point.loss),
      mode: "markers+text",
      marker: resultMarker(outcome),
      text: own.map((point) => String(point.number)),
      textposition: "top center",
      textfont: { color: colour("text") },
      hovertext: own.map((point) => asText(`${point.number}. ${point.name}`)),
      hovertemplate: "%{hovertext}: %{x:.3~r}x, %{y:.3~r}",
      cliponaxis: false,
    };
  });
  const layout = lossLayout(chart, points.map((point) => point.size), points.map((point) => point.loss));
  return { traces, layout: { ...layout, height: 340 } };
}

/** Bars stand at numbered places, so that equal or numeric names stay apart. */
function bars(names, values, format, width) {
  const y = names.map((_, index) => index);
  const trace = { type: "bar", orientation: "h", y, x: values, hovertext: names.map(asText), hovertemplate: `%{hovertext}: %{x:${format}}<extra></extra>` };
  const every = Math.ceil(names.length / 40);
  const labelled = y.filter((index) => index % every === 0);
  const ticktext = labelled.map((index) => asText(shortened(names[index], width < 420 ? 16 : 30)));
  const yaxis = axis("", { tickvals: labelled, ticktext, range: [names.length - 0.4, -0.6], showgrid: false, zeroline: false });
  return { trace, layout: { yaxis, height: Math.max(180, 90 + 22 * labelled.length), bargap: 0.35 } };
}

function rates({ plan, rates: values, rule }, width) {
  if (!plan || !values) return "Rates appear with the first generation.";
  const { trace, layout } = bars(plan.groups, values, ".2%", width);
  const traces = [{ ...trace, name: "rate", marker: { color: colour("accent") } }];
  if (rule) {
    const marker = { symbol: "diamond", size: 9, color: colour("warn"), line: { width: 1, color: colour("card") } };
    traces.push({ ...trace, type: "scatter", mode: "markers", name: `best rule (${rule.name})`, x: rule.rates, marker, cliponaxis: false });
  }
  return { traces, layout: { ...layout, xaxis: axis("share removed", { range: [0, 1], tickformat: ".0%" }) } };
}

function classes({ classes: rows }, width) {
  const changes = rows.map((row) => row.change);
  const { trace, layout } = bars(rows.map((row) => row.name), changes, "+.2f", width);
  const marker = { color: changes.map((change) => colour(change < 0 ? "bad" : "good")) };
  return { traces: [{ ...trace, marker }], layout: { ...layout, xaxis: axis(width < 420 ? "recall (points)" : "change in held-out recall (points)") } };
}

const CHARTS = { members, loss, rates, classes };
const shown = new Map(); // Each element with what makes its chart, to draw it again at another width or theme.

function draw(element) {
  if (!element.isConnected) {
    widths.unobserve(element);
    shown.delete(element);
    return;
  }
  const width = element.clientWidth;
  if (!width) return; // It is hidden, and is drawn when it gets a width.
  const entry = shown.get(element);
  const chart = entry.make(width);
  const empty = typeof chart === "string";
  // Plotly would leave the legend where it stood at the earlier width, over the points.
  const isResized = element.layout?.width !== width;
  entry.width = width;
  if (empty || isResized) {
    Plotly.purge(element);
    element.textContent = empty ? chart : "";
  }
  element.classList.toggle("waiting", empty);
  element.style.height = empty ? "" : `${chart.layout.height ?? HEIGHT}px`;
  element.role = empty ? null : "img";
  element.ariaLabel = empty ? null : `Chart: ${element.parentElement.querySelector("h2")?.textContent ?? "loss against size"}`;
  if (empty) return;
  const layout = {
    width,
    height: HEIGHT,
    margin: { t: 8, r: 16, b: 8, l: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    dragmode: false,
    ...chart.layout,
  };
  // Not Plotly's `responsive`: it takes the height from the element, which takes it from the chart, and both end at 0.
  Plotly.react(element, chart.traces, layout, { displayModeBar: false, typesetMath: false });
}

// A frame later, since drawing changes the height of what is observed.
const widths = new ResizeObserver((changes) => {
  const isStale = (element) => shown.has(element) && shown.get(element).width !== element.clientWidth;
  requestAnimationFrame(() => changes.forEach(({ target }) => isStale(target) && draw(target)));
});

function show(element, make) {
  shown.set(element, { make, width: null });
  widths.observe(element);
  draw(element);
}

/** Fill each element under `root` that names a chart in `data-chart`. */
export function drawCharts(root, data) {
  for (const element of root.querySelectorAll("[data-chart]")) {
    if (!(element.dataset.chart in CHARTS)) continue;
    show(element, (width) => {
      const chart = CHARTS[element.dataset.chart](data, width);
      return typeof chart === "string" && data.ended ? "There is nothing to show." : chart;
    });
  }
}

/** Fill `element` with the `chart` of GET /v1/comparison. */
export function drawComparison(element, chart) {
  element.style.overflow = "hidden"; // Otherwise the chart's width would keep the element from narrowing.
  show(element, () => comparison(chart));
}

dark.addEventListener("change", () => [...shown.keys()].forEach(draw));
