// A job's charts, from its events or its result, and the tables that stand among them.

import { drawCharts } from "../charts.js";
import { Card, TextTable } from "../parts.js";
import { usePlots } from "../plots.js";
import { html, useRef } from "../view.js";
import { Frontier } from "./frontier.js";
import { isActive } from "./state.js";

const Chart = ({ name }) => html`<div data-chart=${name} />`;
const TableCard = ({ table }) => table && html`<${Card} title=${table.title}><${TextTable} ...${table} /><//>`;

export function Charts({ job, live, summary, refresh }) {
  const root = useRef(null);
  const ended = !isActive(job);
  const history = summary?.charts.history.length ? summary.charts.history : live.charts.history;
  const data = { ...(summary?.charts ?? live.charts), history, ended };
  usePlots(root, (element) => drawCharts(element, data), [live.lastId, summary, ended]);

  const tables = summary?.tables ?? {};
  return html`
    <div ref=${root} class="columns">
      <${Card} title="Loss against size"><${Chart} name="loss" /><//>
      ${(!ended || history.length > 0) && html`<${Card} title="Members by generation"><${Chart} name="members" /><//>`}
      ${(!summary || tables.groups) && html`
        <${Card} title="Rate of each group">
          <${Chart} name="rates" />
          ${tables.groups && html`<${TextTable} ...${tables.groups} />`}
          ${summary && !tables.skipped && html`<p class="muted">No layer was skipped.</p>`}
        <//>`}
      ${tables.classes && html`
        <${Card} title="Change by class">
          <${Chart} name="classes" />
          <details><summary class="muted">All classes</summary><${TextTable} ...${tables.classes} /></details>
        <//>`}
      ${tables.frontier && html`<${Frontier} job=${job} table=${tables.frontier} refresh=${refresh} />`}
      ${["recovery", "rounds", "onnx", "skipped"].map((name) => html`<${TableCard} table=${tables[name]} />`)}
    </div>`;
}
