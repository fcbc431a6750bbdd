// The foot of a job's page: how the server treats it, its spec and its events.

import { jobPath, patch } from "../api.js";
import { connection } from "../connection.js";
import { bytes, withFileNames } from "../format.js";
import { ActionError, Badge, Button, Card, Expiry, Scroll, Table } from "../parts.js";
import { useAction } from "../requests.js";
import { SigningSecret } from "../signing-secret.js";
import { html, useState } from "../view.js";
import { inputsOf } from "./inputs.js";
import { isActive } from "./state.js";

function Priority({ job, onChange }) {
  const [typed, setTyped] = useState(null);

  function submit(event) {
    event.preventDefault();
    if (typed !== null) onChange({ priority: Number(typed) }, () => setTyped(null));
  }

  return html`
    <form class="row" onSubmit=${submit}>
      <input class="short" type="number" min="-1000" max="1000" required aria-label="Priority"
        value=${typed ?? job.priority} onInput=${(event) => setTyped(event.target.value)} />
      <button class="small">Set priority</button>
      <span class="muted">Of your own queued jobs, the highest goes first.</span>
    </form>`;
}

export function OnTheServer({ job, refresh }) {
  const action = useAction();

  function change(changes, onDone) {
    action.run(async () => {
      await patch(jobPath(job.id), changes);
      await refresh();
      onDone?.();
    });
  }

  const input = ({ role, id, name }) =>
    html`<dt>${role}</dt><dd title=${id}>${name ?? html`<span class="danger">deleted</span>`}</dd>`;
  return html`
    <${Card} title="On the server">
      <dl class="facts">
        ${inputsOf(job).map(input)}
        <dt>stored</dt>
        <dd class="row">
          <span>${bytes(job.stored_bytes)}</span>
          <span class="muted"><${Expiry} of=${job} /></span>
          <${Button} class="small" isOff=${action.isBusy} onClick=${() => change({ pinned: !job.pinned })}>
            ${job.pinned ? "Unpin" : "Pin"}
          <//>
        </dd>
        ${isActive(job) && html`<dt>priority</dt><dd><${Priority} job=${job} onChange=${change} /></dd>`}
        ${job.webhook && html`
          <dt>webhook</dt>
          <dd class="stack tight">
            <p>${job.webhook}</p>
            <p class="muted">${job.webhook_status ?? "It is sent when the job ends."}</p>
            <${SigningSecret} />
          </dd>`}
      </dl>
      <${ActionError} error=${action.error} />
    <//>`;
}

export function Spec({ job }) {
  const isGiven = (value) => value !== null && !(typeof value === "object" && Object.keys(value).length === 0);
  const lines = Object.entries(job.report?.spec ?? job.spec)
    .filter(([, value]) => isGiven(value))
    .map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  return html`
    <${Card} title=${job.report ? "Resolved spec" : "Spec"}>
      <pre class="spec" tabindex="0">${withFileNames(lines.join("\n"), job.file_names)}</pre>
    <//>`;
}

/** A job can last for days, so any other than today is named. */
function EventTime({ time }) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date(connection.now()).toDateString();
  return html`${!isToday && html`<div>${date.toLocaleDateString()}</div>`}${date.toLocaleTimeString()}`;
}

function EventRow({ event, fileNames }) {
  const word = event.kind === "warning" ? "warning" : event.kind === "status" && event.data.status;
  return html`
    <tr>
      <td><${EventTime} time=${event.created_at} /></td>
      <td>${event.kind !== "status" && event.phase}</td>
      <td>${word && html`<${Badge} word=${word} /> `}${withFileNames(event.message, fileNames)}</td>
    </tr>`;
}

export function Events({ log, fileNames }) {
  if (log.length === 0) return html`<${Card} title="Events"><p class="muted">None yet.</p><//>`;
  const rows = log.toReversed().map((event) => html`<${EventRow} key=${event.id} ...${{ event, fileNames }} />`);
  return html`
    <${Card} title="Events">
      <${Scroll} label="Events"><${Table} kind="events" columns=${["time", "phase", "event"]}>${rows}<//><//>
    <//>`;
}
