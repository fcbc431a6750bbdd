// The top of the page of a job that has succeeded: its budgets, its speed and size, and how to load it.

import { Badge, Card, Copyable, Notes, TextTable, Warnings } from "../parts.js";
import { session } from "../session.js";
import { html } from "../view.js";
import { Downloads } from "./downloads.js";

function Budget({ budget, held, words, share }) {
  const word = held ? "held" : "missed";
  return html`
    <li class=${word}>
      <${Badge} word=${word} /> <strong>${budget}</strong>
      <p>${words}</p>
      <meter value=${String(share ?? 1)} aria-label="Share of the budget" />
    </li>`;
}

function Figure({ label, value, detail }) {
  return html`<div><dt>${label}</dt><dd>${value}</dd><dd class="muted">${detail}</dd></div>`;
}

function pullCommand(job) {
  const server = new URL(".", location.href).href.replace(/\/$/, "");
  return `evoprune pull ${job.id} \\\n  --server ${server} --out result`;
}

export function Result({ job, summary }) {
  const { budgets, beside, tables } = summary;
  const pull = `Pull all files${session.key ? ", with your key in EVOPRUNE_API_KEY" : ""}:`;
  return html`
    <p class="headline">${summary.headline}</p>
    ${budgets.length > 0 && html`<ul class="budgets" aria-label="Budgets">${budgets.map(Budget)}</ul>`}
    <${Card} title=${beside.title}><${TextTable} ...${beside} /><//>
    <div class="columns">
      <${Card} title="Load it">
        <${Copyable} label=${pull} text=${pullCommand(job)} />
        <${Copyable} label="Then, in the folder result:" text=${summary.loading} />
      <//>
      <${Downloads} job=${job} descriptions=${summary.files} />
    </div>
    <${Warnings} messages=${summary.warnings} fileNames=${job.file_names} />
    <dl class="figures">${summary.figures.map(Figure)}</dl>
    <${Card} title=${tables.comparison.title}>
      <${TextTable} ...${tables.comparison} />
      <${Notes} notes=${summary.notes} />
    <//>`;
}

export function Glossary({ terms }) {
  const entry = ([term, meaning]) => html`<dt>${term}</dt><dd>${meaning}</dd>`;
  return html`<${Card} title="Terms"><dl class="terms">${Object.entries(terms).map(entry)}</dl><//>`;
}
