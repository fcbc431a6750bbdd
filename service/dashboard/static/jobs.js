// The list of jobs.

import { get, poll } from "./api.js";
import { badge, empty, failure, fill, h, jobLink, setTitle, table } from "./dom.js";
import { ago, duration, progressBar, progressWords, secondsBetween } from "./format.js";

const PAGE = 20;
const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];

function state(job) {
  if (job.status === "running") return [progressBar(job), h("span.muted", `${job.phase ?? "starting"}: ${progressWords(job)}`)];
  if (job.status === "queued") return h("span", job.message);
  if (job.status === "failed") return h("span.danger", job.error.length > 140 ? `${job.error.slice(0, 140)}…` : job.error);
  const took = job.started_at && duration(secondsBetween(job.started_at, job.finished_at));
  return h("span.muted", !took ? "Never started" : job.status === "succeeded" ? `Took ${took}` : `Stopped after ${took}`);
}

function row(job) {
  const best = job.status === "succeeded" ? job.message : job.status === "running" && job.progress.best;
  const name = [jobLink(job.id, job.name), h("code", job.id)];
  return [name, badge(job.status), state(job), best || "", h("span.muted", ago(job.created_at))];
}

export async function jobsPage({ root, signal, query }) {
  setTitle("Jobs");
  const cursors = []; // the last id of each page before this one
  const search = h("input", { type: "search", placeholder: "Name or id", "aria-label": "Search by name or id", maxlength: 200, value: query.get("search") });
  const options = STATUSES.map((each) => h("option", { selected: each === query.get("status") }, each));
  const status = h("select", { "aria-label": "Status" }, h("option", { value: "" }, "any status"), options);
  const list = h("div", h("p.muted", "Loading…"));
  const newer = h("button", { type: "button", onclick: () => act(() => cursors.pop()) }, "Newer");
  const older = h("button", { type: "button", onclick: () => act(() => cursors.push(lastId)) }, "Older");
  const paging = h("div.row", { hidden: true }, newer, older);
  let [lastId, asked] = [null, 0];

  async function refresh() {
    const turn = ++asked;
    const filter = { status: status.value, search: search.value.trim() };
    const page = await get("v1/jobs", { ...filter, after: cursors.at(-1), limit: PAGE, reports: false }).catch((error) => {
      if (error.status !== 404 || !cursors.pop()) throw error; // The job that this page began after has been deleted.
    });
    if (!page || turn !== asked) return;
    lastId = page.data.at(-1)?.id;
    const focused = document.activeElement;
    [newer.disabled, older.disabled] = [!cursors.length, !page.has_more];
    if (focused.disabled) (focused === older ? newer : older).focus();
    paging.hidden = newer.disabled && older.disabled;
    const columns = ["job", "status", "progress", "best result so far", "submitted"];
    if (page.data.length) fill(list, h("div.card", table("table.list.jobs", columns, page.data.map(row))));
    else if (filter.status || filter.search) fill(list, empty("No job matches", h("p.muted", "Try another name or status.")));
    else fill(list, empty("No jobs yet", h("p.muted", "Give a model, validation data and the loss that you accept."), h("a.button.primary", { href: "#/new", "data-key": "first" }, "Prune your first model")));
  }

  function act(change) {
    change();
    refresh().catch((error) => error.passing || fill(list, failure(error.message)));
  }

  function filtered() {
    const given = Object.entries({ search: search.value, status: status.value }).filter(([, value]) => value);
    history.replaceState(null, "", `#/jobs?${new URLSearchParams(given)}`);
    act(() => (cursors.length = 0));
  }

  const heading = h("div.row.spread", h("h1", "Jobs"), h("a.button.primary", { href: "#/new" }, "New job"));
  root.append(heading, h("div.row.filters", { role: "search", oninput: filtered }, search, status), list, paging);
  await poll(signal, 1500, refresh);
}
