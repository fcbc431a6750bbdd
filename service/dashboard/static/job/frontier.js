// The points that a job found, each of which can be built as a new job.

import { withQuery } from "../api.js";
import { HubTokenField } from "../form/fields.js";
import { ActionError, Button, Card, TextTable, unseen } from "../parts.js";
import { useAction } from "../requests.js";
import { jobAddress } from "../router.js";
import { comesFromHub, submitOnce } from "../submitting.js";
import { html, useState } from "../view.js";
import { missingInputs, needingInputs } from "./inputs.js";

const REMEDY = "Choose Upload and build beside a point, and give the form what is missing.";

/** The spec that builds the point at that index of the job's frontier. */
export function specOfPoint(job, index) {
  const { rates, trunk = null } = job.report.frontier[index];
  const { model } = job.resolved_spec ?? job.spec; // A point belongs to the commit that it was found on.
  return { ...job.spec, model, target: null, rates, trunk };
}

export function Frontier({ job, table, refresh }) {
  const [token, setToken] = useState("");
  const action = useAction();
  const missing = missingInputs(job);

  async function build(index, size) {
    const name = `${job.name.slice(0, 200)} at ${job.spec.epochs ? "the rates of " : ""}${size}`;
    try {
      const built = await needingInputs(job, REMEDY, () => submitOnce({ ...specOfPoint(job, index), name }, token));
      location.hash = jobAddress(built.id);
    } catch (error) {
      await refresh();
      throw error;
    }
  }

  function control(index, size) {
    if (missing) return html`<a href=${withQuery("#/new", { from: job.id, point: index })}>Upload and build</a>`;
    return html`
      <${Button} aria-label="Build the point at ${size}" isOff=${action.isBusy}
        onClick=${() => action.run(() => build(index, size))}>Build<//>`;
  }

  function row([, ...cells], index) {
    const prunes = Object.values(job.report.frontier[index].rates).some(Boolean);
    return [...cells, index !== table.result_row && prunes && control(index, cells[0])];
  }

  const columns = [...table.columns.slice(1), unseen("action")];
  return html`
    <${Card} title="Frontier">
      <p class="muted">
        Build makes another point as a new job, with no search.
        ${job.spec.epochs > 0 && " It is retrained anew, so its scores and size will differ a little."}
      </p>
      <${TextTable} ...${table} columns=${columns} rows=${table.rows.map(row)} />
      <${ActionError} error=${action.error} />
      ${missing && !action.error && html`<p class="notice warning">${missing} ${REMEDY}</p>`}
      ${comesFromHub(job.spec.model) && html`
        <details>
          <summary class="muted">Build from a private model</summary>
          <${HubTokenField} value=${token} onValue=${setToken} />
        </details>`}
    <//>`;
}
