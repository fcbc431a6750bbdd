// The parts of the form for a new job. Each has its `fields`, and the `owners` that answer for each name of the spec.

import { h } from "./dom.js";
import { choiceField, field, fileField, hubTokenField, schemaField, select, textField } from "./fields.js";

// Each metric with a usual amount and unit, which choosing it fills in.
const METRICS = {
  "With labels": {
    accuracy: "1pt", "macro-f1": "1pt", "top-5": "1pt", "worst-class-recall": "3pt", perplexity: "5%", bleu: "1pt", loss: "5%", mse: "5%",
    "micro-f1": "1pt", "entity-f1": "1pt", "answer-f1": "1pt", "exact-match": "1pt", miou: "1pt", "ndcg@10": "1pt", "mrr@10": "1pt",
  },
  "With no labels": {
    agreement: "1pt", cosine: "0.02abs", "recall@10": "10pt", kl: "0.05abs", "output-error": "5%", "entity-agreement": "5pt", "mask-agreement": "5pt",
  },
};
const USUAL = Object.assign({}, ...Object.values(METRICS));
const DATA = {
  data: ["Validation data", "Arrays, a table, text, or a zip of an image folder, with or without labels. A part of it is held out."],
  train: ["Training data (optional)", "For calibration and retraining. It needs no labels."],
  test: ["Test data (optional)", "Scored once at the end, and never used for a choice."],
  holdout: ["Your own held-out data (optional)", "All of the validation data then goes to the search."],
  vocabulary: ["Vocabulary (optional)", "For text and a model with no tokenizer: one token a line."],
};

/** Show only the fields that `visible` names for the choice that is made. */
function switching(choice, visible) {
  const update = () => {
    for (const each of Object.values(visible).flat()) each.element.hidden = !visible[choice.value()].includes(each);
  };
  choice.element.addEventListener("change", update);
  update();
}

export function modelSection(given, signal) {
  const [, fileId, callable] = given.model?.match(/^(file_[0-9a-f]+)(?::(.+))?$/) ?? [];
  const kinds = [["code", "My own Python file"], ["folder", "A Hugging Face folder, zipped"], ["name", "A name: hub, timm, torchvision or built-in"]];
  const kind = choiceField("Source", null, kinds, !given.model || callable ? "code" : fileId ? "folder" : "name");
  const code = fileField("Python file", "Or a zip of the project. The server must allow code.", callable && fileId, signal);
  const builder = textField("Function or class that builds it", "In a zip: FILE.py:NAME.", callable, "lenet5");
  const folder = fileField("Zip of the folder", "As save_pretrained or sentence-transformers writes it.", callable ? null : fileId, signal);
  const name = textField("Model name", "hf:OWNER/NAME[@REVISION], timm:NAME, torchvision:NAME or builtin:NAME.", fileId ? null : given.model, "hf:distilbert/distilgpt2");
  const weights = fileField("Weights", "A safetensors file or a torch checkpoint. A pretrained model needs none.", given.weights, signal);
  const hubToken = hubTokenField();
  switching(kind, { code: [code, builder], folder: [folder], name: [name, hubToken] });
  const source = () => ({ code, folder, name })[kind.value()];
  const model = {
    async value() {
      const found = await source().value();
      if (kind.value() !== "code" || !found) return found;
      if (builder.value()) return `${found}:${builder.value()}`;
      builder.complain("Name the function or class in the file that builds the model.");
      throw new Error("The model is not complete.");
    },
    complain: (message) => source().complain(message.startsWith("is required") ? "The model is required." : message),
  };
  const label = () => (kind.value() === "folder" ? folder.fileName()?.replace(/\.zip$/i, "") : null);
  return { fields: [kind, code, folder, name, builder, weights, hubToken], owners: { model, weights }, label, hubToken };
}

export function dataSection(given, signal) {
  const layouts = [["one", "One file for each"], ["two", "Parallel text: a source and a target file"]];
  const layout = choiceField("Layout", null, layouts, Array.isArray(given.data) ? "two" : "one");
  const pairs = Object.entries(DATA).map(([name, [label, help]]) => {
    const [first, second] = [given[name]].flat();
    return [name, fileField(label, help, first, signal), fileField(`Target side of: ${label.toLowerCase()}`, null, second, signal)];
  });
  switching(layout, { one: [], two: pairs.map((pair) => pair[2]) });
  const owner = ([name, first, second]) => {
    const value = async () => {
      const ids = [await first.value(), layout.value() === "two" && (await second.value())].filter(Boolean);
      return ids.length ? ids : null;
    };
    return [name, { value, complain: (message) => first.complain(message.startsWith("is required") ? "Validation data is required." : message) }];
  };
  const fields = pairs.flatMap((pair) => pair.slice(1));
  return { fields: fields.slice(0, 4), more: [layout, ...fields.slice(4)], owners: Object.fromEntries(pairs.map(owner)) };
}

/** What the user wants, and where the model will run. All that is about pruning follows from these two. */
export function aimSection(given) {
  const aims = { bytes: "A smaller file", latency: "A faster model" };
  const wanted = given.model ? (given.minimize ?? "") : "bytes"; // An earlier job may have left it to its other settings.
  const others = { "": "As the other settings imply", macs: "Fewer multiplications", weights: "Fewer weights" };
  const aim = choiceField("I want", null, Object.entries(wanted in aims ? aims : { ...aims, [wanted]: others[wanted] }), wanted);
  const runtimes = [["torch", "PyTorch"], ["onnx", "ONNX Runtime, on a CPU"]];
  const runtime = choiceField("It will run in", "The result is timed and verified there. Only ONNX Runtime gains speed from int8.", runtimes, given.runtime ?? "torch");
  const batch = textField("Batch size (optional)", "How many inputs you serve at once. Default: 64, or fewer for a large model.", given.latency_batch_size, "64");
  const threads = textField("Threads (optional)", "That serve one batch. Default: the job's cores.", given.latency_threads);
  const update = () => {
    const timed = aim.value() !== "bytes" || runtime.value() === "onnx";
    for (const each of [batch, threads]) each.element.hidden = !timed && !each.value();
  };
  for (const each of [aim, runtime]) each.element.addEventListener("change", update);
  update();
  return { fields: [aim, runtime, batch, threads], owners: { minimize: aim, runtime, latency_batch_size: batch, latency_threads: threads } };
}

function metricSelect(chosen) {
  const option = (name) => h("option", { value: name, selected: name === chosen }, name);
  const groups = Object.entries(METRICS).map(([label, metrics]) => h("optgroup", { label }, Object.keys(metrics).map(option)));
  return h("select", { "aria-label": "Metric" }, groups, !(chosen in USUAL) && option(chosen));
}

export function goalSection(given) {
  const goals = [["budget", "As far as a loss that I accept allows"], ["target", "To a fixed size or time, with the least loss"]];
  if (given.rates) goals.push(["rates", "The same rates again"]);
  const goal = choiceField("How far", null, goals, given.rates ? "rates" : given.target ? "target" : "budget");
  const [, metric = "accuracy", amount = "1", unit = "pt"] = given.budget?.[0]?.match(/^(.+):(.+?)(pt|%|abs)$/) ?? [];
  const parts = [
    h("input", { value: amount, inputmode: "decimal" }),
    select([["pt", "points of"], ["%", "percent of"], ["abs", "units of"]], unit, { "aria-label": "Unit" }),
    metricSelect(metric),
  ];
  let isTyped = Boolean(given.budget?.length);
  for (const each of parts.slice(0, 2)) each.addEventListener("input", () => (isTyped = true));
  parts[2].addEventListener("change", () => {
    const [, usualAmount, usualUnit] = USUAL[parts[2].value]?.match(/^(.+?)(pt|%|abs)$/) ?? [];
    if (usualAmount && !isTyped) [parts[0].value, parts[1].value] = [usualAmount, usualUnit];
  });
  const budget = field("Budget", "The most that may be lost, on data that the search never sees. With no labels, it is measured against your model's own outputs.", parts, () => `${parts[2].value}:${parts[0].value.replace(",", ".")}${parts[1].value}`);
  const further = textField("Further budgets (optional)", "All must hold.", given.budget?.slice(1).join(", "), "worst-class-recall:3pt");
  const target = textField("Target", "A size, as 200kB; the time for one batch, as 5ms; or a factor, as 10x.", given.target ?? "4x");
  // Left empty, it is not sent, and the server fills in its default. Without a budget the server would refuse it.
  const confidence = textField("Confidence (optional)", "How sure it must be that the budget holds on unseen data. Default: 0.9. At 0.5 only the estimate must hold.", given.confidence, "0.9");
  const ofBudget = [budget, further, confidence];
  switching(goal, { budget: ofBudget, target: [target], rates: given.budget ? ofBudget : [] });
  const structures = { "": "Whatever serves the aim", weights: "Single weights", "blocks,channels": "Blocks and channels", channels: "Only channels and heads", blocks: "Only whole blocks", "2:4": "A 2:4 pattern" };
  const removed = String(given.structure ?? "");
  const structure = choiceField("Remove", null, Object.entries({ [removed]: removed, ...structures }), removed);
  const efforts = { quick: "Quick: a fifth of the work", normal: "Normal", thorough: "Thorough: five times the work", max: "All of the time limit" };
  const effort = choiceField("Effort", null, Object.entries(efforts), given.effort ?? "normal");
  const time = textField("Time limit (optional)", "End by then with the best verified result.", given.time_limit, "10m");
  const owners = {
    budget: { ...budget, value: () => (budget.element.hidden ? null : [budget.value(), further.value()].filter(Boolean)) },
    confidence: { ...confidence, value: () => (confidence.element.hidden ? null : confidence.value()?.replace(",", ".") ?? null) },
    target: { ...target, value: () => (target.element.hidden ? null : target.value()) },
    rates: { ...goal, value: () => (goal.value() === "rates" ? given.rates : null) },
    trunk: { ...goal, value: () => (goal.value() === "rates" ? given.trunk : null) },
    structure,
    effort,
    time_limit: time,
  };
  return { fields: [goal, budget, confidence, target, effort, time], more: [further, structure], owners };
}

/** Every field of the spec that no other section has. */
export function otherSection(given, schemas, taken) {
  const others = Object.entries(schemas).filter(([name]) => !(name in taken));
  const owners = Object.fromEntries(others.map(([name, schema]) => [name, schemaField(name, schema, given[name])]));
  return { fields: Object.values(owners), owners, changed: others.some(([name]) => name in given) };
}
