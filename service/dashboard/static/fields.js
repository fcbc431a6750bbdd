// A form's fields. Each has an `element`, a `value()` and a `complain(message)`.

import { get, upload } from "./api.js";
import { fill, h } from "./dom.js";
import { bytes } from "./format.js";

let count = 0;

/** The first control gets the label. The others need an aria-label. */
export function field(label, help, controls, value, ...below) {
  const id = `field-${++count}`;
  const [error, [first]] = [h("p.error", { id: `${id}-error` }), controls];
  first.id = id;
  first.setAttribute("aria-describedby", `${id}-error ${id}-help`);
  const complain = (message) => {
    fill(error, message);
    first.ariaInvalid = message ? "true" : null;
  };
  const parts = first.type === "checkbox" ? first : h("div.parts", controls);
  const element = h("div.field", { oninput: () => complain(null) }, h("label", { for: id }, label), parts, below, error, h("p.muted", { id: `${id}-help` }, help));
  return { element, value, complain };
}

export function select(options, chosen, attributes = {}) {
  return h("select", attributes, options.map(([value, label = value]) => h("option", { value, selected: value === chosen }, label)));
}

export function textField(label, help, given, placeholder) {
  const input = h("input", { value: given, placeholder, spellcheck: "false", autocapitalize: "off" });
  return field(label, help, [input], () => input.value.trim() || null);
}

/** It is sent as a header, so it is in no spec, and no later form is filled in with it. */
export function hubTokenField() {
  const input = h("input", { type: "password", autocomplete: "off", placeholder: "hf_…" });
  const self = field("Hugging Face token (optional)", "For a private or gated model. It is never shown again, and is erased when the job ends.", [input], () => input.value.trim());
  function headers() {
    if (/^[!-~]*$/.test(self.value())) return self.value() ? { "Hub-Token": self.value() } : {};
    self.complain("It holds characters that no token has. Copy it again."); // fetch would report this as an outage.
    throw new Error("The Hugging Face token is not valid.");
  }
  return { ...self, headers };
}

export const comesFromHub = (model) => /^(hf|timm):/i.test(model ?? "");

export function choiceField(label, help, options, chosen) {
  const control = select(options, chosen);
  return field(label, help, [control], () => control.value || null);
}

/** Any other field of the spec, from its JSON schema. The server reads the text and says what is wrong with it. */
export function schemaField(name, schema, given) {
  const kinds = (schema.anyOf ?? [schema]).filter((each) => each.type !== "null");
  if (kinds[0].type === "boolean") {
    const box = h("input", { type: "checkbox", checked: given === true });
    return field(name, schema.description, [box], () => box.checked || null);
  }
  if (kinds.length === 1 && kinds[0].enum) {
    return choiceField(name, schema.description, [["", "default"], ...kinds[0].enum.map((each) => [each])], given);
  }
  const isList = kinds[0].type === "array";
  const text = Array.isArray(given) ? given.join(", ") : given?.constructor === Object ? JSON.stringify(given) : String(given ?? "");
  const input = h("input", { value: text, placeholder: isList && "separated by commas", spellcheck: "false", autocapitalize: "off" });
  return field(name, schema.description, [input], () => {
    if (input.value === text) return given ?? null; // as it was, even if a name in it holds a comma
    if (!input.value.trim()) return null;
    return isList ? input.value.split(",").map((each) => each.trim()).filter(Boolean) : name === "prefix" ? input.value : input.value.trim();
  });
}

/** The upload begins as soon as a file is chosen. The value is a promise of its id, or of null. */
export function fileField(label, help, givenId, leaving) {
  const input = h("input", { type: "file" });
  const [bar, state] = [h("progress", { max: 1, value: 0, hidden: true, "aria-label": `Upload of ${label}` }), h("p.row.muted", { role: "status" })];
  let [id, sending, failed] = [Promise.resolve(givenId ?? null), null, false];
  const self = field(label, help, [input], () => (failed ? send() : id), bar, state);

  function show(words) {
    const onclick = () => {
      input.value = "";
      send();
      input.focus();
    };
    fill(state, words && [h("span", words), h("button.small", { type: "button", "aria-label": `Remove ${label}`, "data-key": "remove", onclick }, "Remove")]);
  }

  function send() {
    sending?.abort();
    const [file, own] = [input.files[0], (sending = new AbortController())];
    [failed, bar.hidden, bar.value] = [false, !file, 0];
    self.complain(null);
    show(file && `Uploading ${bytes(file.size)}`);
    if (!file) return (id = Promise.resolve(null));
    const sent = file.size ? upload(file, (done) => (bar.value = done), AbortSignal.any([own.signal, leaving])) : Promise.reject(new Error("This file is empty. Choose another."));
    id = sent.then((stored) => {
      if (!stored) return own === sending ? null : id; // Another file was chosen meanwhile.
      bar.hidden = true;
      show(`✓ Uploaded, ${bytes(stored.size_bytes)}`);
      return stored.id;
    });
    id.catch((error) => {
      [failed, bar.hidden] = [true, true];
      show("Not uploaded");
      self.complain(error.message);
    });
    return id;
  }

  input.addEventListener("change", send);
  if (givenId) {
    const known = (file) => sending || show(`✓ ${file.name} (${bytes(file.size_bytes)}), as before`);
    get(`v1/files/${encodeURIComponent(givenId)}`).then(known, () => sending || show("The earlier file may no longer be on the server."));
  }
  return { ...self, fileName: () => input.files[0]?.name };
}
