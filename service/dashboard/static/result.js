// What a job that has succeeded adds to its page.

import { downloadWithKey, jobPath, post, storedKey } from "./api.js";
import { card, h, scroll, table } from "./dom.js";
import { comesFromHub, hubTokenField } from "./fields.js";
import { bytes } from "./format.js";

const FILES = new Map([
  ["model.onnx", "the model for onnxruntime"],
  ["packed.safetensors", "the weights in the least room"],
  ["load.py", "loads either checkpoint"],
  ["model/model.safetensors", "the weights at full size"],
  ["report.html", "this page, to keep or send"],
  ["report.json", "every figure"],
]);

const shown = ({ title, columns, rows, numbers }) => scroll(title, table(numbers ? "table.numbers" : "table", columns, rows));

/** Disables a button until its action has ended, in a way that leaves it the focus. */
function busy(attempt, action) {
  return async ({ currentTarget: button }) => {
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";
    await attempt(action);
    button.ariaDisabled = null;
  };
}

function frontier(job, points, attempt) {
  const token = comesFromHub(job.spec.model) && hubTokenField();
  const { model } = job.resolved_spec ?? job.spec; // A point belongs to the commit that it was found on.
  const rows = points.rows.map((row, index) => {
    const { rates, trunk = null } = job.report.frontier[index];
    const build = async () => {
      const name = `${job.name.slice(0, 200)} at ${job.spec.epochs ? "the rates of " : ""}${row[1]}`;
      const { id } = await post("v1/jobs", { ...job.spec, model, name, target: null, rates, trunk }, token ? token.headers() : {});
      location.hash = `#/jobs/${id}`;
    };
    const button = h("button", { type: "button", "aria-label": `Build the point at ${row[1]}`, onclick: busy(attempt, build) }, "Build");
    return [...row.slice(1), row.at(-1) !== "the result" && Object.values(rates).some(Boolean) && button];
  });
  const columns = [...points.columns.slice(1), h("span.unseen", "action")];
  const help = h("p.muted", "A budget must hold on both the search data and the held-out data. Build makes another point as a new job, with no search.", job.spec.epochs && " It is retrained anew, so its scores and size will differ a little.");
  return card("Frontier", help, shown({ ...points, columns, rows }), token && h("details", h("summary.muted", "Build from a private model"), token.element));
}

function downloads(job, attempt) {
  const rank = ({ name }) => (FILES.has(name) ? [...FILES.keys()].indexOf(name) : FILES.size);
  const rows = job.artifacts.toSorted((a, b) => rank(a) - rank(b)).map(({ name, size_bytes: size }) => {
    const href = `${jobPath(job.id)}/artifacts/${name.split("/").map(encodeURIComponent).join("/")}`;
    const note = h("div.muted", FILES.get(name));
    const onclick = async (event) => {
      if (!storedKey()) return;
      event.preventDefault();
      note.textContent = "Fetching…";
      await attempt(() => downloadWithKey(link));
      note.textContent = FILES.get(name) ?? "";
    };
    const link = h("a", { href, download: name.split("/").at(-1), onclick }, name);
    return [[link, note], bytes(size)];
  });
  return card("Downloads", shown({ title: "Downloads", columns: ["file", "size"], rows, numbers: true }));
}

function code(label, text) {
  const block = h("pre", { tabindex: 0 }, text);
  const onclick = async ({ currentTarget: button }) => {
    getSelection().selectAllChildren(block); // The clipboard is closed to pages that come over plain HTTP.
    button.textContent = await navigator.clipboard?.writeText(text).then(() => "Copied", () => null) ?? "Selected";
  };
  return [h("div.row.spread", h("p.muted", label), h("button.small", { type: "button", onclick }, "Copy")), block];
}

export function resultParts(job, { headline, figures, tables, notes, loading }, attempt) {
  const figure = ({ label, value, detail }) => h("div", h("dt", label), h("dd", value), h("dd.muted", detail));
  const server = new URL(".", location.href).href.replace(/\/$/, "");
  const pull = `evoprune pull ${job.id} \\\n  --server ${server} --out result`;
  return {
    top: [
      h("p.headline", headline),
      h("dl.figures", figures.map(figure)),
      ...(tables.plain_int8 ? [card(tables.plain_int8.title, shown(tables.plain_int8))] : []),
      card(tables.comparison.title, shown(tables.comparison), h("ul.notes", notes.map((note) => h("li", note)))),
    ],
    groups: [tables.groups && shown(tables.groups), !tables.skipped && h("p.muted", "No layer was skipped.")].filter(Boolean),
    cards: [
      tables.classes && card("Change by class", h("div", { "data-chart": "classes" }), h("details", h("summary.muted", "All classes"), shown(tables.classes))),
      tables.frontier && frontier(job, tables.frontier, attempt),
      ...[tables.recovery, tables.rounds, tables.onnx, tables.skipped].map((each) => each && card(each.title, shown(each))),
    ].filter(Boolean),
    files: [downloads(job, attempt), card("Load it", code("Pull all files, with their checksums checked:", pull), code("Then, in that folder:", loading))],
  };
}
