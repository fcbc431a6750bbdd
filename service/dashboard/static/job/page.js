// One job: its state and charts while it runs, and then its result.

import { get, jobPath, post, remove, withQuery } from "../api.js";
import { ActionError, Ago, Button, JobBadge, LoadState, Warnings } from "../parts.js";
import { useAction, usePolled } from "../requests.js";
import { useRestoredScroll } from "../router.js";
import { html, useMemo, useRef, useTitle } from "../view.js";
import { Charts } from "./charts.js";
import { Events, OnTheServer, Spec } from "./details.js";
import { Live } from "./live.js";
import { Glossary, Result } from "./result.js";
import { isActive, State } from "./state.js";

const ACTIVE_POLL_MS = 800;
const ENDED_POLL_MS = 10_000; // Its webhook, its files and its expiry may still change.

function useJob(id) {
  const live = useMemo(() => new Live(), []);
  const summary = useRef(null);

  async function load() {
    const job = await get(jobPath(id)); // First, since a job that has ended has no later events.
    await live.catchUp(id);
    if (job.report) summary.current ??= await get(`${jobPath(id)}/summary`);
    return { job, live, summary: summary.current };
  }

  return usePolled(load, ({ job }) => (isActive(job) ? ACTIVE_POLL_MS : ENDED_POLL_MS));
}

function Header({ job, onChange }) {
  const action = useAction();

  async function cancel() {
    if (!confirm("Cancel this job? What it has found so far is lost.")) return;
    await post(`${jobPath(job.id)}/cancel`);
    await onChange();
  }

  async function erase() {
    if (!confirm("Delete this job and its results from the server?")) return;
    await remove(jobPath(job.id));
    location.hash = "#/jobs";
  }

  const [label, act] = isActive(job) ? ["Cancel job", cancel] : ["Delete", erase];
  return html`
    <header class="row spread">
      <div>
        <h1>${job.name} <${JobBadge} job=${job} /></h1>
        <p class="muted">
          <code>${job.id}</code>, submitted <${Ago} time=${job.created_at} />
          ${job.attempt > 1 && `, attempt ${job.attempt}`}
        </p>
      </div>
      <div class="row">
        <a class="button" href=${withQuery("#/new", { from: job.id })}>Run again with changes</a>
        <${Button} key=${label} class="danger" isOff=${action.isBusy} onClick=${() => action.run(act)}>${label}<//>
      </div>
    </header>
    <${ActionError} error=${action.error} />`;
}

export function JobPage({ id }) {
  const polled = useJob(id);
  const state = useRef(null);
  useTitle(polled.data?.job.name ?? "Job");
  useRestoredScroll(polled.data !== null);
  if (!polled.data) return html`<${LoadState} ...${polled} />`;
  const { job, live, summary } = polled.data;

  /** The button that changed the status goes away, so the focus moves to what is said of the new one. */
  async function showNewStatus() {
    state.current?.focus({ preventScroll: true });
    await polled.refresh();
  }

  return html`
    <${Header} job=${job} onChange=${showNewStatus} />
    <${LoadState} ...${polled} />
    <div ref=${state} class="stack" tabindex="-1" role="group" aria-label="State">
      ${summary
        ? html`<${Result} job=${job} summary=${summary} />`
        : html`
          <${State} job=${job} onChange=${showNewStatus} />
          <${Warnings} messages=${live.warnings} fileNames=${job.file_names} />`}
    </div>
    ${(job.status === "running" || live.charts.plan || summary) && html`
      <${Charts} job=${job} live=${live} summary=${summary} refresh=${polled.refresh} />`}
    <div class="columns">
      <${OnTheServer} job=${job} refresh=${polled.refresh} />
      <${Spec} job=${job} />
    </div>
    <div class="columns">
      ${summary && html`<${Glossary} terms=${summary.glossary} />`}
      <${Events} log=${live.log} fileNames=${job.file_names} />
    </div>`;
}
