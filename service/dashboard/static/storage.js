// What the owner keeps on the server: the use against the quota, the uploaded files, and the jobs' files.

import { filePath, jobPath, patch, remove } from "./api.js";
import { bytes, counted } from "./format.js";
import { loadPage, Paging } from "./paging.js";
import { ActionError, Ago, Button, Card, Expiry, JobLink, LoadState, OverQuota, Table, unseen } from "./parts.js";
import { useAction, usePolled } from "./requests.js";
import { html, useRef, useState, useTitle } from "./view.js";

const POLL_MS = 5000;
const FILES = {
  title: "Uploaded files",
  noun: "file",
  path: "v1/files",
  pathOf: filePath,
  name: (file) => html`<strong>${file.name}</strong>`,
  sizeBytes: (file) => file.size_bytes,
  mayDelete: () => true,
  question: (file) => `Delete ${file.name}? A job that used it can then be neither resumed nor built from.`,
};
const JOBS = {
  title: "Jobs' results and snapshots",
  noun: "job",
  path: "v1/jobs",
  query: { reports: false },
  pathOf: jobPath,
  name: (job) => html`<${JobLink} ...${job} />`,
  sizeBytes: (job) => job.stored_bytes,
  mayDelete: (job) => job.finished_at !== null,
  question: (job) => `Delete the job ${job.name} and its results? Its uploaded files stay.`,
};

function Use({ usage }) {
  const { stored_bytes: used, max_stored_bytes: quota, expire_days: days } = usage;
  const hasQuota = quota !== null;
  const limit = hasQuota ? `of ${bytes(quota)} used` : "used, with no limit";
  const look = used >= 0.9 * quota ? "full" : null;
  const expiry = days
    ? `A job expires ${counted(days, "day")} after it ends, and a file as long after its last use. ` +
      "What is pinned stays, and so does a file while a job or a check has it as an input."
    : "Nothing expires on this server.";
  return html`
    <div class="card">
      <p><strong class="large">${bytes(used)}</strong> ${limit}</p>
      ${hasQuota && html`<progress class=${look} max=${quota || 1} value=${used} aria-label="Quota used" />`}
      <${OverQuota} usage=${usage}>Delete files or jobs.<//>
      <p class="muted">${expiry}</p>
    </div>`;
}

/** `kind` is FILES or JOBS. */
function Stored({ kind, onChange }) {
  const [cursors, setCursors] = useState([]);
  const polled = usePolled(() => loadPage(kind.path, kind.query, cursors), POLL_MS, [cursors]);
  const action = useAction();
  const list = useRef(null);
  const page = polled.data;

  async function togglePin(item) {
    await patch(kind.pathOf(item.id), { pinned: !item.pinned });
    await polled.refresh();
  }

  async function erase(item) {
    if (!confirm(kind.question(item))) return;
    await remove(kind.pathOf(item.id));
    list.current?.focus({ preventScroll: true }); // The button goes with its row.
    await Promise.all([polled.refresh(), onChange()]);
  }

  function row(item) {
    const button = (verb, look, act) => html`
      <${Button} class=${look} aria-label="${verb} ${item.name}" isOff=${action.isBusy}
        onClick=${() => action.run(() => act(item))}>${verb}<//>`;
    return html`
      <tr key=${item.id}>
        <td>${kind.name(item)}<code>${item.id}</code></td>
        <td>${bytes(kind.sizeBytes(item))}</td>
        <td class="muted"><${Ago} time=${item.created_at} /><${Expiry} of=${item} /></td>
        <td>
          <div class="row">
            ${button(item.pinned ? "Unpin" : "Pin", null, togglePin)}
            ${kind.mayDelete(item) && button("Delete", "danger", erase)}
          </div>
        </td>
      </tr>`;
  }

  const columns = [kind.noun, "size", "added", unseen("actions")];
  return html`
    <${Card} title=${kind.title}>
      <${LoadState} ...${polled} />
      <${ActionError} error=${action.error} />
      <div ref=${list} tabindex="-1" role="group" aria-label=${kind.title}>
        ${page?.rows.length === 0 && html`<p class="muted">None.</p>`}
        ${page?.rows.length > 0 && html`<${Table} kind="list stored" columns=${columns}>${page.rows.map(row)}<//>`}
      </div>
      ${page && html`<${Paging} page=${page} onTurn=${setCursors} />`}
    <//>`;
}

export function StoragePage({ usage, refreshUsage }) {
  useTitle("Storage");
  return html`
    <h1>Storage</h1>
    <${Use} usage=${usage} />
    <${Stored} kind=${FILES} onChange=${refreshUsage} />
    <${Stored} kind=${JOBS} onChange=${refreshUsage} />`;
}
