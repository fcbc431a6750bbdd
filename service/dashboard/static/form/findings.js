// The check's card: how far the check is, and what it found.

import { bytes, counted, duration, number, withFileNames } from "../format.js";
import { Button, Warnings } from "../parts.js";
import { html } from "../view.js";
import { metricNamed } from "./budget.js";
import { hasPassed } from "./check.js";

const PATIENCE_MS = 10_000; // After that, the user need not wait for the check.
const MOST_NAMES = 20;

function denseScore({ dense, examples }, metrics) {
  const scores = [];
  for (const [name, value] of Object.entries(dense)) {
    const metric = metricNamed(metrics, name);
    if (!metric?.needs_labels) continue;
    if (value === null) scores.push(`${name} not a number`);
    else scores.push(`${name} ${metric.is_share ? `${(100 * value).toFixed(2)}%` : Number(value.toPrecision(4))}`);
  }
  if (scores.length === 0) return "The data has no labels, so candidates are compared with the dense model's outputs.";
  return html`<strong>${scores[0]}</strong>${["", ...scores.slice(1)].join(", ")}
    ${`, on ${counted(examples.scored, "example")}`}`;
}

function expectedTime({ seconds, devices, bytes_per_process: memory }) {
  const onCpu = devices.every((device) => device === "cpu");
  const where = onCpu ? counted(devices.length, "CPU process", "CPU processes") : counted(devices.length, "GPU");
  return html`<strong>about ${duration(seconds)}</strong> on ${where}, with ${bytes(memory)} in each process`;
}

function listing(names) {
  const more = names.length - MOST_NAMES;
  return names.slice(0, MOST_NAMES).join(", ") + (more > 0 ? ` and ${number(more)} more` : "");
}

/** A wrong column or order of classes gives no error, only a low score. */
function HowItWasRead({ spec, classes, other_outputs: outputs }) {
  const fact = (label, words) => words && html`<dt>${label}</dt><dd>${words}</dd>`;
  const isNamed = classes?.names.some((name, index) => name !== String(index));
  const order = isNamed && listing(classes.names.map((name, index) => `${index} = ${name}`));
  const advice = "If the model's order differs, give it as classes, under More settings.";
  const limit = `under a budget, each is held within ${spec.max_output_error}`;
  return [
    fact("input columns", listing([spec.input_columns ?? [], spec.text_column ?? []].flat())),
    fact("label column", spec.label_column),
    fact("classes", order && `${order}; from ${classes.from}. ${advice}`),
    fact("further outputs", outputs.length > 0 && `${listing(outputs)}; ${limit}`),
  ];
}

function Findings({ findings, metrics, isCurrent, budget, onBudget, fileNames }) {
  const { spec, examples } = findings;
  const offer = (text) => html`
    <${Button} class="small" aria-label="Use ${text}" aria-pressed=${String(text === budget)}
      onClick=${() => onBudget(text)}>${text}<//>`;
  const skipped = findings.skipped.length > 0 ? `; ${counted(findings.skipped.length, "layer")} skipped` : "";
  const prunable = `${number(findings.prunable_parameters)} can be pruned${skipped}`;
  return html`
    <dl class="facts">
      <dt>dense score</dt>
      <dd>${denseScore(findings, metrics)}</dd>
      <dt>model</dt>
      <dd>${spec.task}, with ${counted(findings.parameters, "parameter")}, of which ${prunable}</dd>
      <dt>data</dt>
      <dd>${counted(examples.search, "example")} to search on, and ${number(examples.holdout)} held out</dd>
      <${HowItWasRead} ...${findings} />
      <dt>a budget to start with</dt>
      <dd>${offer(findings.suggested_budget)}</dd>
      ${findings.tightest_budgets.length > 0 && html`
        <dt>tightest budgets that the data supports</dt>
        <dd class="row">${findings.tightest_budgets.map(offer)}</dd>`}
      ${isCurrent && html`<dt>expected time</dt><dd>${expectedTime(findings.estimate)}</dd>`}
    </dl>
    ${isCurrent && html`<${Warnings} messages=${findings.warnings} fileNames=${fileNames} />`}`;
}

function statusWords({ check, findings, isCheckCurrent }) {
  if (check && !check.outcome) {
    return check.progress?.status === "queued" ? `${check.progress.message}…` : "Loading the model and the data…";
  }
  if (!isCheckCurrent) {
    if (findings) return "The settings have changed. Check again for their warnings and time.";
    return "It loads the model and the data, and scores the dense model. No job is made until it passes.";
  }
  if (hasPassed(check.outcome)) return html`<span class="good">✓ The model, the weights and the data fit.</span>`;
  return check.outcome.errors.length > 0 ? "The check found something to correct." : "The check could not finish.";
}

export function CheckCard({ starter, metrics, budget, onBudget, fileNames }) {
  const { check, findings } = starter;
  const isRunning = check !== null && !check.outcome;
  const outcome = starter.isCheckCurrent ? check.outcome : null;
  const isSlow = isRunning && Date.now() - check.began > PATIENCE_MS;
  const maySkip = (isSlow || Boolean(outcome?.obstacle)) && check.errors.length === 0;
  return html`
    <section class="card" aria-label="Check">
      <div class="row spread">
        <div><h2>Check</h2><p class="muted" role="status">${statusWords(starter)}</p></div>
        <${Button} isOff=${isRunning && starter.isCheckCurrent} onClick=${() => starter.checkNow()}>
          ${check ? "Check again" : "Check"}
        <//>
      </div>
      ${isRunning && html`<progress aria-label="Checking" />`}
      ${outcome?.obstacle && html`
        <p class="notice warning" role="alert">${withFileNames(outcome.obstacle, fileNames)}</p>`}
      ${maySkip && html`<${Button} onClick=${() => starter.startUnchecked()}>Start without the check<//>`}
      ${findings && html`
        <${Findings} findings=${findings} metrics=${metrics} isCurrent=${Boolean(outcome) && hasPassed(outcome)}
          budget=${budget} onBudget=${onBudget} fileNames=${fileNames} />`}
    </section>`;
}
