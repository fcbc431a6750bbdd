// From a spec to what the form's fields hold, and back. The server reads the text, and says what is wrong with it.

import { hubTokenError } from "../submitting.js";
import { budgetText, budgetValues } from "./budget.js";

export const DATA_FIELDS = ["data", "train", "test", "holdout", "vocabulary"];
export const targetSide = (field) => `${field}.target`;
/** They concern only the server, so no check depends on them. */
export const SERVER_FIELDS = ["name", "priority", "pinned", "webhook"];
/** They say what is wanted of the model and the data, not how those are read. */
export const GOAL_FIELDS = [
  ...["minimize", "runtime", "latency_batch_size", "latency_threads", "structure", "effort", "time_limit"],
  ...["budget", "confidence", "target", "rates", "trunk"],
];
const OWN_FIELDS = ["model", "weights", ...DATA_FIELDS, ...GOAL_FIELDS, ...SERVER_FIELDS];
const UPLOADED_MODEL = /^(file_[0-9a-f]+)(?::(.+))?$/;
const BUILDER = /^(.+\.py:)?[\p{L}_][\p{L}\p{N}_]*(\.[\p{L}_][\p{L}\p{N}_]*)*$/u;

/** The spec's fields for which the form has none of its own, each with its JSON schema. */
export function otherFields(schemas) {
  return Object.entries(schemas).filter(([name]) => !OWN_FIELDS.includes(name));
}

export const typesOf = (schema) => (schema.anyOf ?? [schema]).filter((each) => each.type !== "null");

export function asText(value) {
  if (Array.isArray(value)) return value.join(", ");
  return value?.constructor === Object ? JSON.stringify(value) : String(value ?? "");
}

/** `given` is an earlier job's submission, or empty. */
export function valuesOf(given) {
  const [, fileId, builder] = given.model?.match(UPLOADED_MODEL) ?? [];
  const values = {};
  for (const [name, value] of Object.entries(given)) values[name] = typeof value === "boolean" ? value : asText(value);
  let source = fileId ? "folder" : "name";
  if (!given.model || builder) source = "code";
  let goal = given.target ? "target" : "budget";
  if (given.rates) goal = "rates";
  return {
    ...values,
    ...budgetValues(given.budget?.[0] ?? "accuracy:1pt"),
    source,
    goal,
    builder: builder ?? "",
    modelName: fileId ? "" : (given.model ?? ""),
    layout: Array.isArray(given.data) ? "two" : "one",
    minimize: given.model ? (given.minimize ?? "") : "bytes", // An earlier job may have left it to its other settings.
    runtime: given.runtime ?? "torch",
    effort: given.effort ?? "normal",
    structure: String(given.structure ?? ""),
    target: given.target ?? "4x",
    further: asText(given.budget?.slice(1)),
    isBudgetChosen: Boolean(given.budget?.length),
  };
}

/** The id in each of the form's file fields. */
export function fileIdsOf(given) {
  const [, fileId, builder] = given.model?.match(UPLOADED_MODEL) ?? [];
  const ids = { [builder ? "code" : "folder"]: fileId, weights: given.weights };
  for (const field of DATA_FIELDS) [ids[field], ids[targetSide(field)]] = [given[field]].flat();
  return Object.fromEntries(Object.entries(ids).filter(([, id]) => id));
}

/** The file fields that count, by the choices that are made. */
export function fileFieldsInUse({ source, layout }) {
  const targets = layout === "two" ? DATA_FIELDS.map(targetSide) : [];
  return [...(source === "name" ? [] : [source]), "weights", ...DATA_FIELDS, ...targets];
}

export function hasBudget({ values, given }) {
  return values.goal === "budget" || (values.goal === "rates" && Boolean(given.budget?.length));
}

/** The form's field at which an error about the spec's `model` stands. */
export const modelField = ({ source }) => (source === "name" ? "modelName" : source);

/** What can be told without the server, by the form's field. */
export function localErrors(draft) {
  const { values, files } = draft;
  const errors = {};
  if (values.source === "name") {
    if (!values.modelName.trim()) errors.modelName = "Name the model.";
    if (hubTokenError(draft.hubToken)) errors.hub_token = hubTokenError(draft.hubToken);
  } else if (!files[values.source]) {
    errors[values.source] = "Choose the model's file.";
  }
  if (values.source === "code" && !BUILDER.test(values.builder.trim())) {
    errors.builder = values.builder.trim()
      ? "Give only its name, such as lenet5, with no brackets. Arguments go in model_args, under More settings."
      : "Name the function or class in the file that builds the model.";
  }
  if (!files.data) errors.data = "Choose the validation data.";
  for (const field of values.layout === "two" ? DATA_FIELDS : []) {
    if (files[targetSide(field)] && !files[field]) errors[field] = "Choose the source side too.";
  }
  if (hasBudget(draft) && !values.amount.trim()) errors.budget = "Give the loss that you accept, such as 1.";
  if (values.goal === "target" && !values.target.trim()) errors.target = "Give a size, a time or a factor.";
  return errors;
}

/** What a field that takes only a number must hold, if `text` breaks that rule. */
export function numberRule(schema, text) {
  const [type, ...others] = schema ? typesOf(schema) : [];
  if (others.length > 0 || !["integer", "number"].includes(type?.type)) return null;
  const value = Number(text);
  const limits = [
    ["at least", type.minimum, value >= type.minimum],
    ["over", type.exclusiveMinimum, value > type.exclusiveMinimum],
    ["at most", type.maximum, value <= type.maximum],
    ["under", type.exclusiveMaximum, value < type.exclusiveMaximum],
  ].filter(([, limit]) => limit !== undefined);
  const isWhole = type.type === "integer";
  if ((isWhole ? Number.isInteger(value) : Number.isFinite(value)) && limits.every(([, , holds]) => holds)) return null;
  const range = limits.map(([words, limit]) => `${words} ${limit}`).join(" and ");
  return `Give a ${isWhole ? "whole " : ""}number${range && ` that is ${range}`}, not '${text}'.`;
}

function modelOf({ values, files }) {
  if (values.source === "name") return values.modelName.trim();
  const id = files[values.source]?.id;
  return values.source === "code" && id ? `${id}:${values.builder.trim()}` : id;
}

function goalOf(draft) {
  const { values, given } = draft;
  const goal = {};
  if (hasBudget(draft)) {
    goal.budget = [budgetText(values), values.further.trim()].filter(Boolean);
    goal.confidence = values.confidence?.trim().replace(/^0,/, "0.");
  }
  if (values.goal === "target") goal.target = values.target.trim();
  if (values.goal === "rates") Object.assign(goal, { rates: given.rates, trunk: given.trunk });
  return goal;
}

function otherValue(name, schema, { values, given }) {
  const value = values[name] ?? "";
  if (typeof value === "boolean") return value || null;
  if (value === asText(given[name])) return given[name]; // as it was, even if a name in it holds a comma
  if (name === "prefix") return value; // Its spaces count.
  if (!value.trim() || typesOf(schema)[0].type !== "array") return value.trim();
  return value.split(",").map((each) => each.trim()).filter(Boolean);
}

/** The body of POST /v1/jobs. What is empty is left out, so that the server fills in its default. */
export function submissionOf(draft, schemas, usage) {
  const { values, files } = draft;
  const body = { model: modelOf(draft), weights: files.weights?.id, ...goalOf(draft), pinned: values.pinned || null };
  for (const field of DATA_FIELDS) {
    const sides = values.layout === "two" ? [field, targetSide(field)] : [field];
    if (files[field]) body[field] = sides.filter((side) => files[side]).map((side) => files[side].id);
  }
  const texts = ["minimize", "runtime", "latency_batch_size", "latency_threads", "structure", "effort", "time_limit"];
  for (const name of [...texts, "name", "priority"]) body[name] = values[name]?.trim();
  if (usage.webhook_hosts.length > 0) body.webhook = values.webhook?.trim();
  if (values.source === "folder") body.name ||= files.folder?.name?.replace(/\.zip$/i, "");
  for (const [name, schema] of otherFields(schemas)) body[name] = otherValue(name, schema, draft);
  // An ONNX file keeps its zeros, and takes a byte for each weight. Only smaller shapes make it smaller still.
  if (body.minimize === "bytes" && body.runtime === "onnx" && !body.structure && !body.bits && !body.rates) {
    Object.assign(body, { structure: "blocks,channels", bits: 8 });
  }
  return Object.fromEntries(Object.entries(body).filter(([, value]) => value != null && value !== ""));
}
