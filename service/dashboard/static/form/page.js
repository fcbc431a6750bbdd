// The form for a new job, empty or filled in from an earlier one.

import { find, get, jobPath } from "../api.js";
import { sentence, withFileNames } from "../format.js";
import { specOfPoint } from "../job/frontier.js";
import { Button, Card, Failure, LoadState, OverQuota } from "../parts.js";
import { usePolled } from "../requests.js";
import { route, useRestoredScroll } from "../router.js";
import { html, useLayoutEffect, useMemo, useRef, useState, useStore, useTitle } from "../view.js";
import { BudgetField, budgetText, budgetValues } from "./budget.js";
import { errorOfFailure } from "./check.js";
import { dropDraft, findDraft, newDraft } from "./draft.js";
import { FileField, HubTokenField } from "./fields.js";
import { CheckCard } from "./findings.js";
import { sectionsOf } from "./sections.js";
import { Starter } from "./starter.js";
import { fileFieldsInUse, hasBudget } from "./values.js";

function givenBy(job, point) {
  const spec = point !== null && job.report?.frontier[point] ? specOfPoint(job, point) : job.spec;
  return { ...spec, priority: job.priority || null, pinned: job.pinned, webhook: job.webhook };
}

async function loadForm(entry, query, owner) {
  const [openapi, metrics, earlier] = await Promise.all([
    get("openapi.json"),
    get("v1/budget-metrics"),
    query.has("from") ? get(jobPath(query.get("from"))) : null,
  ]);
  const given = earlier ? givenBy(earlier, query.get("point")) : {};
  const draft = findDraft(entry, String(query), owner) ?? newDraft(entry, String(query), owner, given);
  const lastJob = draft.jobId ? await find(jobPath(draft.jobId)) : earlier;
  return { schemas: openapi.components.schemas.Submission.properties, metrics: metrics.data, draft, lastJob };
}

function isSet({ values, files }, name) {
  return name === "layout" ? values.layout === "two" : Boolean(files[name] || values[name]);
}

/** Ties one of the sections' fields to the draft. */
function BoundField({ field: { Kind, partOf, ...field }, draft, starter, metrics }) {
  const { name } = field;
  const errorAt = (place) => starter.errors.find((error) => error.field === place)?.detail;
  const edit = (change) => (value) => {
    change(value);
    starter.noteEdit(name, partOf);
  };
  const props = { ...field, error: errorAt(name) && withFileNames(sentence(errorAt(name)), draft.fileNames) };
  // The server does not tell the parts of one of its fields apart.
  props.isSuspect = Boolean(partOf && starter.check?.errors.length && errorAt(partOf));
  if (Kind === FileField) {
    const onFile = edit((file) => draft.setFile(name, file));
    Object.assign(props, { file: draft.files[name], isChecked: Boolean(starter.findings), onFile });
  } else if (Kind === BudgetField) {
    Object.assign(props, { values: draft.values, metrics, onValues: edit((values) => draft.setValues(values)) });
  } else if (Kind === HubTokenField) {
    Object.assign(props, { value: draft.hubToken, onValue: edit((hubToken) => draft.update({ hubToken })) });
  } else {
    Object.assign(props, { value: draft.values[name], onValue: edit((value) => draft.setValues({ [name]: value })) });
  }
  return html`<${Kind} ...${props} />`;
}

function useStarter({ draft, schemas, lastJob, usage }) {
  const starter = useStore(useMemo(() => new Starter(draft, schemas, usage), []));
  useLayoutEffect(() => {
    if (lastJob?.error_kind === "bad-input") starter.complain([errorOfFailure(lastJob)]);
    draft.retryUploads();
    draft.settleFiles(fileFieldsInUse(draft.values)).catch(() => null); // Start looks again.
    return () => starter.close();
  }, []);

  const storedIds = Object.values(draft.files).map((file) => file.id).join();
  const idsAtFirst = useRef(storedIds);
  useLayoutEffect(() => {
    if (storedIds !== idsAtFirst.current) starter.checkNewInputs();
  }, [storedIds]);
  return starter;
}

function Form({ heading, onReset, ...loaded }) {
  const { schemas, metrics, usage } = loaded;
  const draft = useStore(loaded.draft);
  const starter = useStarter(loaded);
  const form = useRef(null);
  const { main, more } = sectionsOf(draft, schemas, usage);
  const [isMoreOpen, setMoreOpen] = useState(() => more.some(({ name }) => isSet(draft, name)));

  useLayoutEffect(() => {
    if (form.current.querySelector("details [aria-invalid=true]")) form.current.querySelector("details").open = true;
  }, [starter.errors.map(({ field }) => field).join(), starter.complaints]);
  useLayoutEffect(() => {
    if (starter.complaints === 0) return;
    const marked = form.current.querySelector("[aria-invalid=true]") ?? form.current.querySelector("button.primary");
    marked.focus({ preventScroll: true });
    marked.scrollIntoView({ block: "center" });
  }, [starter.complaints]);

  function submit(event) {
    event.preventDefault();
    starter.start();
  }

  function takeBudget(text) {
    const goal = draft.values.goal === "rates" && draft.given.budget ? "rates" : "budget";
    draft.setValues({ ...budgetValues(text), goal, isBudgetChosen: true });
    starter.noteEdit("budget");
    starter.checkNow();
  }

  const bound = (field) =>
    html`<${BoundField} key=${field.name} field=${field} draft=${draft} starter=${starter} metrics=${metrics} />`;
  const grid = (fields) => html`<div class="fields">${fields.map(bound)}</div>`;
  const shown = [...Object.values(main).flat(), ...more].map(({ name }) => name);
  const elsewhere = starter.errors.filter(({ field }) => !shown.includes(field));
  const failure = ({ field, detail }) =>
    html`<${Failure}>${field && `${field}: `}${withFileNames(detail, draft.fileNames)}<//>`;
  return html`
    <form ref=${form} class="stack" novalidate onSubmit=${submit} onChange=${() => starter.checkNewInputs()}>
      <h1>${heading}</h1>
      <${OverQuota} usage=${usage}><a href="#/storage">See what you store.</a><//>
      ${Object.entries(main).map(([title, fields]) => html`<${Card} title=${title}>${grid(fields)}<//>`)}
      <details class="card" open=${isMoreOpen} onToggle=${(event) => setMoreOpen(event.target.open)}>
        <summary>More settings</summary>
        ${grid(more)}
      </details>
      <${CheckCard} starter=${starter} metrics=${metrics} onBudget=${takeBudget} fileNames=${draft.fileNames}
        budget=${hasBudget(draft) && budgetText(draft.values)} />
      ${elsewhere.map(failure)}
      ${starter.errors.length > elsewhere.length && html`<${Failure}>Correct the marked fields, and start again.<//>`}
      <div class="row">
        <button class="primary" aria-disabled=${starter.isStarting ? "true" : null}>
          ${starter.isStarting ? "Starting…" : "Start pruning"}
        </button>
        <${Button} onClick=${onReset}>Reset the form<//>
      </div>
    </form>`;
}

export function NewJobPage({ query, usage }) {
  const heading = query.has("from") ? "Run again with changes" : "New job";
  useTitle(heading);
  const polled = usePolled(() => loadForm(route.entry, query, usage.owner), null);
  useRestoredScroll(polled.data !== null);
  if (!polled.data) return html`<${LoadState} ...${polled} />`;
  const { draft } = polled.data;

  function reset() {
    if (!confirm("Discard what you have typed and chosen here?")) return;
    dropDraft(draft);
    newDraft(route.entry, draft.origin, usage.owner, draft.given);
    document.querySelector("main").focus();
    polled.refresh();
  }

  return html`<${Form} key=${draft} ...${polled.data} heading=${heading} usage=${usage} onReset=${reset} />`;
}
