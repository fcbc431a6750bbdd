// What is said of a job that has no result: why it waits, how far it is, or why it ended.

import { jobPath, post } from "../api.js";
import { HubTokenField } from "../form/fields.js";
import { progressWords, withFileNames } from "../format.js";
import { ActionError, Failure, JobProgress } from "../parts.js";
import { useAction } from "../requests.js";
import { comesFromHub, hubHeaders } from "../submitting.js";
import { html, useState } from "../view.js";
import { needingInputs } from "./inputs.js";

export const isActive = (job) => ["queued", "running"].includes(job.status);

function Queued({ job }) {
  const place = job.place && html`<strong>Place ${job.place} in the queue. </strong>`;
  return html`<p class="notice queued">${place}${job.message}</p>`;
}

function Running({ job }) {
  const phases = ["check", "calibrate", "search", ...(job.spec.epochs ? ["retrain"] : []), "verify", "export"];
  // With no epochs, the distillation between the rounds counts as a part of the search.
  const now = phases.indexOf(job.phase === "retrain" && !job.spec.epochs ? "search" : (job.phase ?? "check"));
  const step = (phase, index) =>
    html`<li class=${index < now ? "past" : null} aria-current=${index === now ? "step" : null}>${phase}</li>`;
  return html`
    <div class="card">
      <div class="row spread"><ol class="phases">${phases.map(step)}</ol><strong>${progressWords(job)}</strong></div>
      <${JobProgress} job=${job} />
      <p class="muted">${job.message}</p>
      ${job.progress.best && html`<p>Best so far: <strong>${job.progress.best}</strong></p>`}
    </div>`;
}

/** A failed job goes on from its snapshot, or starts again if it has none. */
function Failed({ job, onChange }) {
  const [token, setToken] = useState(""); // The server erased the earlier one.
  const action = useAction();

  function resume(event) {
    event.preventDefault();
    const send = () => post(`${jobPath(job.id)}/resume`, null, hubHeaders(job.spec.model, token));
    action.run(async () => {
      await needingInputs(job, "Choose Run again with changes, and upload what is missing.", send);
      await onChange();
    });
  }

  const title = job.error_kind === "bad-input" && !job.has_snapshot ? "The input needs a change." : "The job failed.";
  const saved = job.has_snapshot
    ? "Its work so far is kept with the job."
    : "It has saved no work, so it would start from the beginning.";
  return html`
    <${Failure}><strong>${title}</strong> ${withFileNames(job.error, job.file_names)}<//>
    <form class="card" onSubmit=${resume}>
      ${comesFromHub(job.spec.model) && html`
        <div class="fields"><${HubTokenField} value=${token} onValue=${setToken} /></div>`}
      <div class="row">
        <button class=${job.has_snapshot ? "primary" : null}>${job.has_snapshot ? "Resume" : "Try again"}</button>
        <p class="muted">${saved}</p>
      </div>
      <${ActionError} error=${action.error} />
    </form>`;
}

export function State({ job, onChange }) {
  if (job.status === "queued") return html`<${Queued} job=${job} />`;
  if (job.status === "running") return html`<${Running} job=${job} />`;
  if (job.status === "failed") return html`<${Failed} job=${job} onChange=${onChange} />`;
  return html`<p class="notice">This job was cancelled, and left no files.</p>`;
}
