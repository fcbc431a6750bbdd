// Small components that several pages use.

import { connection } from "./connection.js";
import { duration, secondsBetween, withFileNames } from "./format.js";
import { jobAddress } from "./router.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "./view.js";

const COPIED_MS = 2000;

export const Badge = ({ word }) => html`<span class="badge ${word}">${word}</span>`;
export const JobBadge = ({ job }) => html`<${Badge} word=${job.outcome ?? job.status} />`;
export const JobLink = ({ id, name }) => html`<a href=${jobAddress(id)}>${name}</a>`;
export const Card = ({ title, children }) => html`<section class="card"><h2>${title}</h2>${children}</section>`;
export const Empty = ({ title, children }) => html`<div class="card empty"><h2>${title}</h2>${children}</div>`;
export const Failure = ({ children }) => html`<p class="notice failed" role="alert">${children}</p>`;
export const BackToJobs = () => html`<p><a href="#/jobs">Back to the jobs</a></p>`;

export function JobProgress({ job }) {
  return html`<progress max="1" value=${job.progress.done ?? 0} aria-label="Progress" />`;
}

export function Warnings({ messages, fileNames }) {
  const warning = (message) => html`<p key=${message} class="notice warning">${withFileNames(message, fileNames)}</p>`;
  return [...new Set(messages)].map(warning);
}

/** `children` say what to do about it. */
export function OverQuota({ usage: { stored_bytes: used, max_stored_bytes: quota }, children }) {
  if (quota === null || used <= quota) return null;
  return html`<p class="notice failed">You are over your limit, so no upload or new job starts. ${children}</p>`;
}

/** The error of a `useAction`. It is brought into view, since its button may be far from it. */
export function ActionError({ error }) {
  const notice = useRef(null);
  useLayoutEffect(() => {
    notice.current?.scrollIntoView({ block: "nearest" });
  }, [error]);
  return error && html`<p ref=${notice} class="notice failed" role="alert">${error.message}</p>`;
}

/** What to say of a `usePolled` that has no data yet, or has failed. An outage has its own notice. */
export function LoadState({ data, error }) {
  if (!error || error.isOutage) return data ? null : html`<p class="muted">Loading…</p>`;
  if (error.mayPass) return html`<${Failure}>${error.message} Trying again…<//>`;
  if (error.status !== 404) return html`<${Failure}>${error.message}<//><${BackToJobs} />`;
  return html`
    <${Empty} title="Not found">
      <p class="muted">It may have been deleted, have expired, or belong to another key.</p>
      <${BackToJobs} />
    <//>`;
}

/** Unlike a disabled button, one that is `isOff` keeps the keyboard's focus. */
export function Button({ isOff, onClick, children, ...attributes }) {
  return html`
    <button type="button" ...${attributes} aria-disabled=${isOff ? "true" : null} onClick=${isOff ? null : onClick}>
      ${children}
    </button>`;
}

/** It opens with the result's row in view, if it has one. */
export function Scroll({ label, children }) {
  const box = useRef(null);
  useLayoutEffect(() => {
    const row = box.current.querySelector("tr.result");
    if (row) box.current.scrollTop = row.offsetTop - box.current.clientHeight / 2;
  }, []);
  return html`<div ref=${box} class="scroll" tabindex="0" role="group" aria-label=${label}>${children}</div>`;
}

export function Table({ kind, columns, children }) {
  return html`
    <table class=${kind}>
      <thead><tr>${columns.map((column) => html`<th scope="col">${column}</th>`)}</tr></thead>
      <tbody>${children}</tbody>
    </table>`;
}

export const unseen = (words) => html`<span class="unseen">${words}</span>`;

/** One of the tables that the API words for people. */
export function TextTable({ title, columns, rows, numbers, notes = [], result_row: resultRow }) {
  const row = (cells, index) =>
    html`<tr class=${index === resultRow ? "result" : null}>${cells.map((cell) => html`<td>${cell}</td>`)}</tr>`;
  return html`
    <${Scroll} label=${title}>
      <${Table} kind=${numbers ? "numbers" : null} columns=${columns}>${rows.map(row)}<//>
    <//>
    <${Notes} notes=${notes} />`;
}

export function Notes({ notes }) {
  return notes.length > 0 && html`<ul class="notes">${notes.map((note) => html`<li>${note}</li>`)}</ul>`;
}

/** By the server's clock. It moves on whenever its page polls. */
function Time({ time, words }) {
  return html`<time datetime=${time} title=${new Date(time).toLocaleString()}>${words}</time>`;
}

export function Ago({ time }) {
  return html`<${Time} time=${time} words=${`${duration(secondsBetween(time, connection.now()))} ago`} />`;
}

/** When a job or a file expires. */
export function Expiry({ of: { pinned, expires_at: time } }) {
  if (pinned) return "never expires";
  if (!time) return null;
  const seconds = secondsBetween(connection.now(), time);
  return html`<${Time} time=${time} words=${seconds > 0 ? `expires in ${duration(seconds)}` : "about to expire"} />`;
}

export function Copyable({ label, text }) {
  const block = useRef(null);
  const [said, setSaid] = useState(null);
  useEffect(() => {
    const timer = said && setTimeout(() => setSaid(null), COPIED_MS);
    return () => clearTimeout(timer);
  }, [said]);

  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
      setSaid("Copied");
    } catch {
      getSelection().selectAllChildren(block.current); // The clipboard is closed to pages that come over plain HTTP.
      setSaid("Selected");
    }
  }

  return html`
    <div class="row spread">
      <p class="muted">${label}</p>
      <${Button} class="small" aria-live="polite" onClick=${copy}>${said ?? "Copy"}<//>
    </div>
    <pre ref=${block} tabindex="0">${text}</pre>`;
}
