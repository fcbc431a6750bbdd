// The list of jobs. Its filter, page and ticks are in the address, so Back and a reload keep them.

import { withQuery } from "./api.js";
import { counted, duration, progressWords, secondsBetween, withFileNames } from "./format.js";
import { loadPage, Paging } from "./paging.js";
import { Ago, Button, Empty, Expiry, JobBadge, JobLink, JobProgress, LoadState, Table, unseen } from "./parts.js";
import { usePolled } from "./requests.js";
import { replaceQuery, useRestoredScroll } from "./router.js";
import { html, useLayoutEffect, useTitle } from "./view.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];
const POLL_MS = 1500;
const MOST_ERROR_LETTERS = 140;

function State({ job }) {
  if (job.status === "running") {
    return html`
      <${JobProgress} job=${job} />
      <span class="muted">${job.phase ?? "starting"}: ${progressWords(job)}</span>`;
  }
  if (job.status === "queued") {
    return html`
      ${job.place && html`<strong>Place ${job.place} in the queue</strong>`}
      <span class="muted">${job.message}</span>
      ${job.priority !== 0 && html`<span class="muted">Priority ${job.priority}</span>`}`;
  }
  if (job.status === "failed") {
    const error = withFileNames(job.error, job.file_names);
    const shown = error.length > MOST_ERROR_LETTERS ? `${error.slice(0, MOST_ERROR_LETTERS)}…` : error;
    return html`<span class="danger">${shown}</span>`;
  }
  if (!job.started_at) return html`<span class="muted">Never started</span>`;
  const took = duration(secondsBetween(job.started_at, job.finished_at));
  const waits = job.attempt > 1 && `, with the waits between its ${job.attempt} attempts`;
  return html`<span class="muted">${job.status === "succeeded" ? "Took" : "Stopped after"} ${took}${waits}</span>`;
}

function bestResult(job) {
  if (job.status === "succeeded") return job.message;
  return job.status === "running" ? job.progress.best : null;
}

function Row({ job, isTicked, onTick }) {
  return html`
    <tr>
      <td class="tick">
        ${job.status === "succeeded" && html`
          <input type="checkbox" aria-label="Compare ${job.name}" checked=${isTicked} onChange=${onTick} />`}
      </td>
      <td><${JobLink} ...${job} /><code>${job.id}</code></td>
      <td><${JobBadge} job=${job} /></td>
      <td><${State} job=${job} /></td>
      <td>${bestResult(job)}</td>
      <td class="muted"><${Ago} time=${job.created_at} /><${Expiry} of=${job} /></td>
    </tr>`;
}

function NoJobs({ isFiltered }) {
  if (isFiltered) return html`<${Empty} title="No job matches"><p class="muted">Try another name or status.</p><//>`;
  return html`
    <${Empty} title="No jobs yet">
      <p class="muted">Give a model, validation data and the loss that you accept.</p>
      <a class="button primary" href="#/new">Prune your first model</a>
    <//>`;
}

function CompareBar({ ticked, onClear }) {
  return html`
    <div class="card row compare-bar">
      <span role="status">${counted(ticked.length, "job")} ticked</span>
      ${ticked.length > 1
        ? html`<a class="button primary" href=${withQuery("#/compare", { job: ticked })}>Compare</a>`
        : html`<span class="muted">Tick another to compare them.</span>`}
      <${Button} onClick=${onClear}>Untick all<//>
    </div>`;
}

export function JobsPage({ query }) {
  useTitle("Jobs");
  const search = query.get("search") ?? "";
  const status = STATUSES.includes(query.get("status")) ? query.get("status") : "";
  const cursors = query.getAll("after");
  const ticked = query.getAll("job");
  const change = (changes) => replaceQuery({ search, status, after: cursors, job: ticked, ...changes });

  const load = () => loadPage("v1/jobs", { search: search.trim(), status, reports: false }, cursors);
  const polled = usePolled(load, POLL_MS, [search, status, cursors.join()]);
  const page = polled.data;
  useRestoredScroll(page !== null);
  useLayoutEffect(() => {
    if (page && page.cursors.length < cursors.length) change({ after: page.cursors });
  }, [page]);

  function row(job) {
    const isTicked = ticked.includes(job.id);
    const toggle = () => change({ job: isTicked ? ticked.filter((id) => id !== job.id) : [...ticked, job.id] });
    return html`<${Row} key=${job.id} job=${job} isTicked=${isTicked} onTick=${toggle} />`;
  }

  function turn(after) {
    change({ after });
    scrollTo(0, 0);
  }

  const columns = [unseen("compare"), "job", "status", "progress", "best result so far", "submitted"];
  return html`
    <div class="row spread"><h1>Jobs</h1><a class="button primary" href="#/new">New job</a></div>
    <div class="row filters" role="search">
      <input type="search" placeholder="Name or id" aria-label="Search by name or id" maxlength="200" value=${search}
        onInput=${(event) => change({ search: event.target.value, after: null })} />
      <select aria-label="Status" value=${status}
        onChange=${(event) => change({ status: event.target.value, after: null })}>
        <option value="">any status</option>
        ${STATUSES.map((each) => html`<option value=${each}>${each}</option>`)}
      </select>
    </div>
    <${LoadState} ...${polled} />
    ${page?.rows.length === 0 && html`<${NoJobs} isFiltered=${Boolean(search.trim() || status)} />`}
    ${page?.rows.length > 0 && html`
      <div class="card"><${Table} kind="list jobs" columns=${columns}>${page.rows.map(row)}<//></div>`}
    ${page && html`<${Paging} page=${page} onTurn=${turn} />`}
    ${ticked.length > 0 && html`<${CompareBar} ticked=${ticked} onClear=${() => change({ job: null })} />`}`;
}
