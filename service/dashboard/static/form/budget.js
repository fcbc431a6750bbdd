// The budget's field: an amount, a unit and a metric. The metrics and their units come from the API.

import { html } from "../view.js";
import { Field, Options, TEXT } from "./fields.js";

const HELP =
  "The most that may be lost, on data that the search never sees. " +
  "With no labels, it is measured against your model's own outputs.";

/** From a budget as the server writes it, such as accuracy:1pt. */
export function budgetValues(text) {
  const [, metric, amount, unit] = text.match(/^(.+):(.*[\d.])(\D+)$/);
  return { metric, amount, unit };
}

/** All that was typed is passed on. A unit or a whole budget that was typed counts in place of the menus. */
export function budgetText({ metric, amount, unit }) {
  const typed = amount.trim().replace(/^(0),(?=\d)|^(\d+),(?=\d\d?(\D|$))/, "$1$2."); // a decimal comma, but not 1,000
  if (typed.includes(":")) return typed;
  return /[a-z%]$/i.test(typed) ? `${metric}:${typed}` : `${metric}:${typed}${unit}`;
}

/** The API lists recall@10 for recall at any depth. */
export function metricNamed(metrics, name) {
  const family = (text) => text.replace(/@\d+$/, "@");
  return metrics.find((each) => family(each.name) === family(name));
}

export function BudgetField({ values, metrics, error, onValues }) {
  const units = metricNamed(metrics, values.metric)?.units ?? { [values.unit]: values.unit };

  function chooseMetric(name) {
    const metric = metricNamed(metrics, name);
    const keepsAmount = values.isBudgetChosen && values.unit in metric.units;
    const usual = { amount: String(metric.usual_amount), unit: metric.usual_unit };
    onValues({ metric: name, ...(keepsAmount ? {} : usual) });
  }

  /** Once the user leaves the amount, a unit that they typed moves to the menu. */
  function moveUnit() {
    const [, amount, word] = values.amount.trim().toLowerCase().match(/^([\d.,]+) ?([a-z%]+)$/) ?? [];
    const unit = Object.keys(units).find((each) => each === word || units[each] === word);
    if (unit) onValues({ amount, unit });
  }

  function group(label, needsLabels) {
    const options = metrics.filter((each) => each.needs_labels === needsLabels).map(({ name }) => [name, name]);
    return html`<optgroup label=${label}><${Options} options=${options} /></optgroup>`;
  }

  const controls = (attributes) => html`
    <div class="parts">
      <input ...${attributes} ...${TEXT} inputmode="decimal" value=${values.amount} onChange=${moveUnit}
        onInput=${(event) => onValues({ amount: event.target.value, isBudgetChosen: true })} />
      <select aria-label="Unit" value=${values.unit}
        onInput=${(event) => onValues({ unit: event.target.value, isBudgetChosen: true })}>
        <${Options} options=${Object.entries(units).map(([unit, words]) => [unit, `${words} of`])} />
      </select>
      <select aria-label="Metric" value=${values.metric} onInput=${(event) => chooseMetric(event.target.value)}>
        ${group("With labels", true)}
        ${group("With no labels", false)}
        ${!metrics.some(({ name }) => name === values.metric) && html`<option>${values.metric}</option>`}
      </select>
    </div>`;
  return html`<${Field} name="budget" label="Budget" help=${HELP} error=${error} control=${controls} />`;
}
