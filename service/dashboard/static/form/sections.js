// Which fields the form has for the choices that are made. Each is its component, as `Kind`, and that one's props.

import { counted } from "../format.js";
import { SigningSecret } from "../signing-secret.js";
import { html } from "../view.js";
import { BudgetField } from "./budget.js";
import { ChoiceField, FileField, HubTokenField, TextField, TickField } from "./fields.js";
import { hasBudget, otherFields, targetSide, typesOf } from "./values.js";

const AIMS = { bytes: "A smaller file", latency: "A faster model" };
const OTHER_AIMS = { "": "As the other settings imply", macs: "Fewer multiplications", weights: "Fewer weights" };
const RUNTIMES = { torch: "PyTorch", onnx: "ONNX Runtime, on a CPU" };
const SOURCES = {
  code: "My own Python file",
  folder: "A Hugging Face folder, zipped",
  name: "A name: hub, timm, torchvision or built-in",
};
const LAYOUTS = { one: "One file for each", two: "Parallel text: a source and a target file" };
const DATA = {
  data: [
    "Validation data",
    "Arrays, a table, text, or a zip of an image folder, with or without labels. A part of it is held out.",
  ],
  train: ["Training data (optional)", "For calibration and retraining. It needs no labels."],
  test: ["Test data (optional)", "Scored once at the end, and never used for a choice."],
  holdout: ["Your own held-out data (optional)", "All of the validation data then goes to the search."],
  vocabulary: ["Vocabulary (optional)", "For text and a model with no tokenizer: one token a line."],
};
const GOALS = {
  budget: "As far as a loss that I accept allows",
  target: "To a fixed size or time, with the least loss",
};
const EFFORTS = {
  quick: "Quick: a fifth of the work",
  normal: "Normal",
  thorough: "Thorough: five times the work",
  max: "All of the time limit",
};
const STRUCTURES = {
  "": "Whatever serves the aim",
  weights: "Single weights",
  "blocks,channels": "Blocks and channels",
  channels: "Only channels and heads",
  blocks: "Only whole blocks",
  "2:4": "A 2:4 pattern",
};

const text = (name, label, help, placeholder) => ({ Kind: TextField, name, label, help, placeholder });
const choice = (name, label, options, help) => ({ Kind: ChoiceField, name, label, options, help });
const tick = (name, label, help) => ({ Kind: TickField, name, label, help });
const file = (name, label, help) => ({ Kind: FileField, name, label, help });

/** What the user wants, and where the model will run. All that is about pruning follows from these two. */
function aimFields({ values, given }) {
  const earlier = given.model ? (given.minimize ?? "") : "bytes";
  const aims = earlier in AIMS ? AIMS : { ...AIMS, [earlier]: OTHER_AIMS[earlier] };
  const where = "The result is timed and verified there. Only ONNX Runtime gains speed from int8.";
  const batch = "How many inputs you serve at once. Default: 64, or fewer for a large model.";
  const timing = [
    text("latency_batch_size", "Batch size (optional)", batch, "64"),
    text("latency_threads", "Threads (optional)", "That serve one batch. Default: the job's cores."),
  ];
  const isTimed = values.minimize !== "bytes" || values.runtime === "onnx";
  return [
    choice("minimize", "I want", aims),
    choice("runtime", "It will run in", RUNTIMES, where),
    ...(isTimed || timing.some(({ name }) => values[name]) ? timing : []),
  ];
}

function modelFields({ values }) {
  const source = choice("source", "Source", SOURCES);
  const formats = "A safetensors file or a torch checkpoint. A pretrained model needs none.";
  const weights = file("weights", "Weights", formats);
  if (values.source === "code") {
    const code = file("code", "Python file", "Or a zip of the project. The server must allow code.");
    const builder = text("builder", "Function or class that builds it", "In a zip: FILE.py:NAME.", "lenet5");
    return [source, code, { ...builder, partOf: "code" }, weights];
  }
  if (values.source === "folder") {
    const help = "As save_pretrained or sentence-transformers writes it.";
    return [source, file("folder", "Zip of the folder", help), weights];
  }
  const forms = "hf:OWNER/NAME[@REVISION], timm:NAME, torchvision:NAME or builtin:NAME.";
  const name = text("modelName", "Model name", forms, "hf:distilbert/distilgpt2");
  return [source, name, weights, { Kind: HubTokenField, name: "hub_token" }];
}

function dataFields({ values }, names) {
  return names.flatMap((name) => {
    const [label, help] = DATA[name];
    const target = { ...file(targetSide(name), `Target side of: ${label.toLowerCase()}`), partOf: name };
    return values.layout === "two" ? [file(name, label, help), target] : [file(name, label, help)];
  });
}

function limitFields(draft) {
  const goals = draft.given.rates ? { ...GOALS, rates: "The same rates again" } : GOALS;
  const fields = [choice("goal", "How far", goals)];
  if (hasBudget(draft)) {
    const sure =
      "How sure it must be that the budget holds on unseen data. Default: 0.9. At 0.5 only the estimate must hold.";
    fields.push({ Kind: BudgetField, name: "budget" }, text("confidence", "Confidence (optional)", sure, "0.9"));
  }
  if (draft.values.goal === "target") {
    const forms = "A size, as 200kB; the time for one batch, as 5ms; or a factor, as 10x.";
    const caveat = draft.values.runtime === "onnx" ? " A size counts the packed file, and model.onnx is larger." : "";
    fields.push(text("target", "Target", forms + caveat));
  }
  return [
    ...fields,
    choice("effort", "Effort", EFFORTS),
    text("time_limit", "Time limit (optional)", "End by then with the best verified result, as 10m.", "none"),
  ];
}

function serverFields({ webhook_hosts: hosts, expire_days: days }) {
  const expiry = days ? `Otherwise it expires ${counted(days, "day")} after it ends.` : "Nothing expires here for now.";
  const fields = [
    text("name", "Name (optional)", "A label for lists and reports."),
    text("priority", "Priority (optional)", "Of your own queued jobs, the highest goes first.", "0"),
  ];
  if (hosts.length > 0) {
    const help = `A URL that is told when the job ends, at ${hosts.join(" or ")}.`;
    fields.push({ ...text("webhook", "Webhook (optional)", help), children: html`<${SigningSecret} />` });
  }
  return [...fields, tick("pinned", "Pin the job and its files", expiry)];
}

function schemaField([name, schema]) {
  const types = typesOf(schema);
  if (types[0].type === "boolean") return tick(name, name, schema.description);
  if (types.length === 1 && types[0].enum) {
    const options = Object.fromEntries([["", "default"], ...types[0].enum.map((each) => [each, each])]);
    return choice(name, name, options, schema.description);
  }
  return text(name, name, schema.description, types[0].type === "array" ? "separated by commas" : undefined);
}

function moreFields(draft, schemas) {
  const earlier = String(draft.given.structure ?? "");
  const further = text("further", "Further budgets (optional)", "All must hold.", "worst-class-recall:3pt");
  return [
    choice("layout", "Layout", LAYOUTS),
    ...dataFields(draft, ["test", "holdout", "vocabulary"]),
    ...(hasBudget(draft) ? [further] : []),
    choice("structure", "Remove", earlier in STRUCTURES ? STRUCTURES : { ...STRUCTURES, [earlier]: earlier }),
    ...otherFields(schemas).map(schemaField),
  ];
}

/** `main` has the fields of each card by its title. `more` has those that are folded away. */
export function sectionsOf(draft, schemas, usage) {
  const main = {
    Aim: aimFields(draft),
    Model: modelFields(draft),
    Data: dataFields(draft, ["data", "train"]),
    Limits: limitFields(draft),
    Job: serverFields(usage),
  };
  return { main, more: moreFields(draft, schemas) };
}
