// The kinds of field. Each is given its value and its error, and keeps nothing.

import { bytes } from "../format.js";
import { Button } from "../parts.js";
import { html } from "../view.js";

export const TEXT = { spellcheck: false, autocapitalize: "off" };

/** `control` makes the input from the attributes that tie it to its label, error and help. */
export function Field({ name, label, help, error, isSuspect, control, children }) {
  const id = `field-${name}`;
  const attributes = {
    id,
    "aria-describedby": `${id}-error ${id}-help`,
    "aria-invalid": error || isSuspect ? "true" : null,
  };
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      ${control(attributes)}
      <p id="${id}-error" class="error" aria-live="polite">${error}</p>
      <p id="${id}-help" class="muted">${help}</p>
      ${children}
    </div>`;
}

export function TextField({ value = "", onValue, placeholder, inputAttributes, ...field }) {
  const control = (attributes) => html`
    <input ...${attributes} ...${TEXT} ...${inputAttributes} value=${value} placeholder=${placeholder}
      onInput=${(event) => onValue(event.target.value)} />`;
  return html`<${Field} ...${field} control=${control} />`;
}

export function HubTokenField(field) {
  return html`
    <${TextField} name="hub_token" label="Hugging Face token (optional)" placeholder="hf_…" ...${field}
      help="For a private or gated model. It is never shown again, and is erased when the job ends."
      inputAttributes=${{ type: "password", autocomplete: "off" }} />`;
}

export function Options({ options }) {
  return options.map(([value, label]) => html`<option key=${value} value=${value}>${label}</option>`);
}

/** `options` maps each value to its label. */
export function ChoiceField({ value = "", onValue, options, ...field }) {
  const control = (attributes) => html`
    <select ...${attributes} value=${value} onInput=${(event) => onValue(event.target.value)}>
      <${Options} options=${Object.entries(options)} />
    </select>`;
  return html`<${Field} ...${field} control=${control} />`;
}

export function TickField({ value, onValue, ...field }) {
  const control = (attributes) => html`
    <input ...${attributes} type="checkbox" checked=${value === true}
      onInput=${(event) => onValue(event.target.checked)} />`;
  return html`<${Field} ...${field} control=${control} />`;
}

function fileState(file, isChecked, error) {
  if (file.isGone) return "Deleted";
  if (file.error) return "Not uploaded";
  if (!file.id) return `Uploading ${bytes(file.sizeBytes)}`;
  const size = file.sizeBytes ? `, ${bytes(file.sizeBytes)}` : "";
  if (error) return `Uploaded${size}`;
  return isChecked ? html`<span class="good">✓ Checked</span>${size}` : `Uploaded${size}, not checked yet`;
}

function fileError(file) {
  if (file?.isGone) return "This file has been deleted from the server. Choose it again, or remove it.";
  if (file?.error?.code !== "quota") return file?.error?.message;
  return html`${file.error.message} <a href="#/storage">See what you store.</a>`;
}

/** `file` is one of a draft's files. The input is unseen, since it cannot name a file that was uploaded earlier. */
export function FileField({ file, isChecked, onFile, ...field }) {
  const error = fileError(file) ?? field.error;

  function choose({ target: input }) {
    if (input.files.length > 0) onFile(input.files[0]);
    input.value = ""; // The same file may be chosen again, after it was changed.
  }

  function remove(event) {
    event.target.closest(".field").querySelector("input").focus();
    onFile(null);
  }

  const control = (attributes) => html`
    <div class="file">
      <input ...${attributes} type="file" title="" onChange=${choose} />
      <span class="choose" aria-hidden="true">Choose file</span>
      <span class=${file ? "name" : "name muted"}>${file ? (file.name ?? "The earlier file") : "None chosen"}</span>
    </div>
    ${file && !file.id && !file.error && html`
      <progress max="1" value=${file.done} aria-label="Upload of ${field.label}" />`}
    ${file && html`
      <p class="row muted">
        <span role="status">${fileState(file, isChecked, error)}</span>
        <${Button} class="small" aria-label="Remove ${field.label}" onClick=${remove}>Remove<//>
      </p>`}`;
  return html`<${Field} ...${field} error=${error} control=${control} />`;
}
