// One job: its state and charts while it runs, and then its result.

import { get, jobPath, poll, post, remove } from "./api.js";
import { drawCharts } from "./charts.js";
import { badge, card, failure, fill, h, scroll, setTitle, table } from "./dom.js";
import { comesFromHub, hubTokenField } from "./fields.js";
import { ago, progressBar, progressWords } from "./format.js";
import { Live } from "./live.js";
import { resultParts } from "./result.js";

const isActive = (job) => ["queued", "running"].includes(job.status);
const chart = (name) => h("div", { "data-chart": name });

/** It is large, so only this page loads it. */
function loadPlotly() {
  return new Promise((resolve) => {
    if (window.Plotly) resolve(true);
    else document.head.append(h("script", { src: "static/plotly.min.js", onload: () => resolve(true), onerror: () => resolve(false) }));
  });
}

/** A failed job goes on from its snapshot, or starts again if it has none. */
function resumeForm(job, attempt) {
  const token = comesFromHub(job.spec.model) && hubTokenField(); // The server erased the earlier one.
  const resume = async () => {
    await post(`${jobPath(job.id)}/resume`, null, token ? token.headers() : {});
    dispatchEvent(new Event("hashchange")); // The page stopped polling when the job ended, so it is opened anew.
  };
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(resume);
  };
  const words = job.has_snapshot ? "Its work so far is kept until you delete the job." : "It has saved no work, so it would start from the beginning.";
  const button = h("button", { class: job.has_snapshot && "primary" }, job.has_snapshot ? "Resume" : "Try again");
  return h("form.card", { onsubmit }, token && h("div.fields", token.element), h("div.row", button, h("p.muted", words)));
}

function state(job, attempt) {
  if (job.status === "queued") return h("p.notice.queued", job.message);
  if (job.status === "cancelled") return h("p.notice", "This job was cancelled, and left no files.");
  if (job.status === "failed") {
    const title = job.error_kind === "bad-input" && !job.has_snapshot ? "The input needs a change. " : "The job failed. ";
    return h("div.stack", failure([h("strong", title), job.error]), resumeForm(job, attempt));
  }
  if (job.status !== "running") return null;
  const phases = ["check", "calibrate", "search", ...(job.spec.epochs ? ["retrain"] : []), "verify", "export"];
  const now = phases.indexOf(job.phase ?? "check");
  const steps = phases.map((phase, index) => h(index < now ? "li.past" : "li", { "aria-current": index === now && "step" }, phase));
  const best = job.progress.best && h("p", "Best so far: ", h("strong", job.progress.best));
  return h("div.card", h("div.row.spread", h("ol.phases", steps), h("strong", progressWords(job))), progressBar(job), h("p.muted", job.message), best);
}

function actions(job, attempt) {
  const button = (selector, label, question, action) =>
    h(selector, { type: "button", "data-key": label, onclick: () => confirm(question) && attempt(action) }, label);
  const again = h("a.button", { href: `#/new?from=${job.id}`, "data-key": "again" }, "Run again with changes");
  if (isActive(job)) {
    const question = "Cancel this job? What it has found so far is lost.";
    return [again, button("button.danger", "Cancel job", question, () => post(`${jobPath(job.id)}/cancel`))];
  }
  const erase = () => remove(jobPath(job.id)).then(() => (location.hash = "#/jobs"));
  return [again, button("button.danger", "Delete", "Delete this job and its files from the server?", erase)];
}

function specLines(spec) {
  const isGiven = (value) => value !== null && !(typeof value === "object" && !Object.keys(value).length);
  const line = ([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`;
  return Object.entries(spec).filter(([, value]) => isGiven(value)).map(line).join("\n");
}

function eventTable(log) {
  const row = (event) => [new Date(event.created_at).toLocaleTimeString(), event.phase, [event.kind === "warning" && [badge("warning"), " "], event.message]];
  return log.length ? table("table.events", ["time", "phase", "event"], log.toReversed().map(row)) : h("p.muted", "None yet.");
}

export async function jobPage({ root, signal, id }) {
  const [title, about, buttons, errors, status] = [h("h1", "Loading…"), h("p.muted"), h("div.row"), h("div"), h("div")];
  const [result, warnings, events, spec] = [h("div.stack"), h("div.stack"), scroll("Events"), h("pre", { tabindex: 0 })];
  const [members, groups] = [card("Members by generation", chart("members")), card("Rate of each group", chart("rates"))];
  const charts = h("div.columns", { hidden: true }, card("Loss against size", chart("loss")), members, groups);
  const specTitle = h("h2", "Spec");
  const records = h("div.columns", { hidden: true }, card("Events", events), h("section.card", specTitle, spec));
  const files = h("div.columns");
  root.append(h("header.row.spread", h("div", title, about), buttons), errors, status, result, warnings, charts, files, records);
  signal.addEventListener("abort", () => root.querySelectorAll("[data-chart]").forEach((each) => window.Plotly?.purge(each)));

  async function attempt(action) {
    fill(errors);
    await action().catch((error) => {
      fill(errors, failure(error.message));
      errors.scrollIntoView({ block: "center" });
    });
  }

  const live = new Live();
  let [stale, summary] = [true, null];
  await poll(signal, 800, async () => {
    const job = await get(jobPath(id)); // First, since a job that has ended has no later events.
    stale = (await live.catchUp(id)) || stale;
    if (job.report && !summary) {
      summary = await get(`${jobPath(id)}/summary`);
      const parts = resultParts(job, summary, attempt);
      fill(result, parts.top);
      groups.append(...parts.groups);
      groups.hidden = !summary.tables.groups;
      charts.append(...parts.cards);
      fill(files, parts.files);
      fill(specTitle, "Resolved spec");
    }
    if (signal.aborted) return false;
    setTitle(job.name);
    fill(title, job.name, " ", badge(summary?.verdict ?? job.status));
    fill(about, h("code", job.id), ", submitted ", ago(job.created_at), job.attempt > 1 && `, attempt ${job.attempt}`);
    fill(buttons, actions(job, attempt));
    fill(status, state(job, attempt));
    const said = summary?.warnings ?? live.log.filter((event) => event.kind === "warning").map((event) => event.message);
    fill(warnings, said.map((message) => h("p.notice.warning", message)));
    fill(events, eventTable(live.log));
    fill(spec, specLines(job.report?.spec ?? job.spec));
    const history = summary?.charts.history.length ? summary.charts.history : live.charts.history;
    const data = { ...(summary?.charts ?? live.charts), history, ended: !isActive(job) };
    [records.hidden, charts.hidden, members.hidden] = [false, job.status !== "running" && !data.plan, data.ended && !history.length];
    if (!charts.hidden && (stale || data.ended)) {
      stale = !(await loadPlotly());
      if (!stale && !signal.aborted) drawCharts(root, data);
    }
    return isActive(job) || (stale && !charts.hidden);
  });
}
