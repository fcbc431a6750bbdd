// The form for a new job, empty or filled in from an earlier one.

import { get, jobPath, poll, post } from "./api.js";
import { card, failure, fill, h, setTitle } from "./dom.js";
import { comesFromHub, textField } from "./fields.js";
import { aimSection, dataSection, goalSection, modelSection, otherSection } from "./sections.js";

const grid = (fields) => h("div.fields", fields.map((each) => each.element));
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export async function newJobPage({ root, signal, query }) {
  const heading = query.has("from") ? "Run again with changes" : "New job";
  setTitle(heading);
  let schemas, earlier;
  await poll(signal, 1500, async () => {
    // The first request asks for a key, if one is needed, before anything has been typed.
    earlier = query.has("from") ? await get(jobPath(query.get("from"))) : void (await get("v1/files", { limit: 1 }));
    schemas = (await get("openapi.json")).components.schemas.Submission.properties;
    return false;
  });
  if (signal.aborted) return;

  const given = earlier?.spec ?? {};
  const [aim, model, data, goal] = [aimSection(given), modelSection(given, signal), dataSection(given, signal), goalSection(given)];
  const name = textField("Name (optional)", "A label for lists and reports.", given.name);
  const main = { ...aim.owners, ...model.owners, ...data.owners, ...goal.owners, name: { ...name, value: () => name.value() ?? model.label() } };
  const other = otherSection(given, schemas, main);
  const owners = { ...main, ...other.owners };
  const more = h("details.card", { open: other.changed || "structure" in given || Array.isArray(given.data) }, h("summary", "More settings"), grid([...data.more, ...goal.more, ...other.fields]));
  const [problem, button] = [h("div"), h("button.primary", "Start pruning")];
  const form = h("form.stack", { novalidate: true, onsubmit }, h("h1", heading), card("Aim", grid(aim.fields)), card("Model", grid(model.fields)), card("Data", grid(data.fields)), card("Limits", grid([...goal.fields, name])), more, problem, h("div.row", button));
  root.append(h("div", form));
  let sent = { body: null, key: null }; // A repeat of the same spec, after a lost answer, makes no second job.

  function complain(message, errors) {
    const fields = { ...owners, hub_token: model.hubToken };
    const placed = errors.filter((each) => each.field in fields);
    placed.forEach((each) => fields[each.field].complain(each.detail));
    const marked = form.querySelector(".field:not([hidden]) [aria-invalid=true]");
    fill(problem, failure(marked && placed.length ? "Correct the marked fields, and start it again." : message));
    more.open ||= more.querySelector("[aria-invalid=true]") !== null;
    (marked ?? button).focus();
  }

  async function onsubmit(event) {
    event.preventDefault();
    for (const each of [aim, model, data, goal, other].flatMap((section) => [...section.fields, ...(section.more ?? [])])) each.complain(null);
    fill(problem);
    [button.disabled, button.textContent] = [true, "Sending…"];
    try {
      const spec = Object.fromEntries(await Promise.all(Object.entries(owners).map(async ([key, owner]) => [key, await owner.value()])));
      if (signal.aborted) return;
      // An ONNX file keeps its zeros, and takes a byte for each weight. Only smaller shapes make it smaller still.
      if (spec.minimize === "bytes" && spec.runtime === "onnx" && !spec.structure && !spec.bits && !spec.rates) Object.assign(spec, { structure: "blocks,channels", bits: 8 });
      if (JSON.stringify(spec) !== sent.body) sent = { body: JSON.stringify(spec), key: newKey() };
      const headers = { "Idempotency-Key": sent.key, ...(comesFromHub(spec.model) && model.hubToken.headers()) };
      location.hash = `#/jobs/${(await post("v1/jobs", spec, headers)).id}`;
    } catch (error) {
      [button.disabled, button.textContent] = [false, "Start pruning"];
      complain(error.message, error.errors ?? []);
    }
  }

  if (earlier?.error_kind === "bad-input") {
    const [, field, detail] = earlier.error.match(/^(\w+): (.*)$/s) ?? [];
    complain(earlier.error, [{ field, detail }]);
  }
}
