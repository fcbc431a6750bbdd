// Several results in one table and one chart. The address names the jobs.

import { get } from "./api.js";
import { drawComparison } from "./charts.js";
import { BackToJobs, Badge, Card, Empty, JobLink, LoadState, Notes, TextTable } from "./parts.js";
import { usePlots } from "./plots.js";
import { usePolled } from "./requests.js";
import { html, useRef, useTitle } from "./view.js";

function Comparison({ ids, table, chart, notes }) {
  const root = useRef(null);
  usePlots(root, (element) => drawComparison(element.querySelector(".comparison-chart"), chart), [chart]);
  const rows = table.rows.map(([name, outcome, ...cells], index) => [
    html`<${JobLink} id=${ids[index]} name=${name} />`,
    html`<${Badge} word=${outcome} />`,
    ...cells.map((cell, place) => html`<span class="label">${table.columns[place + 2]}</span>${cell}`),
  ]);
  return html`
    <div ref=${root} class="stack comparison">
      <${Card} title="Results">
        <${TextTable} ...${table} rows=${rows} numbers=${false} />
        <${Notes} notes=${notes} />
      <//>
      <${Card} title="Loss against size"><div class="comparison-chart" /><//>
    </div>`;
}

function LoadedComparison({ ids }) {
  const polled = usePolled(() => get("v1/comparison", { job: ids }), null);
  return html`<${LoadState} ...${polled} />${polled.data && html`<${Comparison} ids=${ids} ...${polled.data} />`}`;
}

export function ComparePage({ query }) {
  useTitle("Compare jobs");
  const ids = [...new Set(query.getAll("job"))];
  if (ids.length < 2) return html`<${Empty} title="Tick two or more finished jobs in the list"><${BackToJobs} /><//>`;
  return html`
    <header>
      <h1>Compare jobs</h1>
      <p class="muted">This page's address shows the same to whoever may see these jobs.</p>
    </header>
    <${LoadedComparison} ids=${ids} />`;
}
