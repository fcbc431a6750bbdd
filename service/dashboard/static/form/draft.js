// What has been typed and uploaded. It outlives the page, so Back, a reload or a new key loses nothing.

import { filePath, find, upload } from "../api.js";
import { Store } from "../view.js";
import { fileIdsOf, valuesOf } from "./values.js";

const ITEM = "evoprune-drafts";
const MOST_DRAFTS = 10;

class Draft extends Store {
  owner;
  origin; // the query of the address at which it began
  entries = []; // the history entries that show it
  given; // the submission that it was filled in from
  values;
  files = {}; // by field: `name`, `sizeBytes`, and `id` once it is stored; or `done`, `error` or `isGone`
  jobId = null; // of the job that it started
  hubToken = ""; // It is never saved.
  #uploads = new Map();

  update(changes) {
    super.update(changes);
    save();
  }

  /** By id. */
  get fileNames() {
    return Object.fromEntries(Object.values(this.files).map(({ id, name }) => [id, name ?? "the earlier file"]));
  }

  setValues(changes) {
    this.update({ values: { ...this.values, ...changes } });
  }

  /** Begins to upload a file of the browser's. Null empties the field. */
  setFile(field, file) {
    this.#uploads.get(field)?.controller.abort();
    this.#uploads.delete(field);
    if (!file) return this.#noteFile(field, undefined);
    const controller = new AbortController();
    this.#uploads.set(field, { file, controller, ended: this.#upload(field, file, controller.signal) });
  }

  /** Sends again what failed for want of a key, of room or of the server. */
  retryUploads() {
    for (const [field, { file }] of [...this.#uploads]) {
      if (this.files[field].error) this.setFile(field, file);
    }
  }

  /** Waits for those fields' uploads, and looks whether their files are still there. Says whether all are. */
  async settleFiles(fields) {
    const isUploading = (field) => this.files[field] && !this.files[field].id && !this.files[field].error;
    while (fields.some(isUploading)) await this.#uploads.get(fields.find(isUploading)).ended;
    await Promise.all(fields.map((field) => this.#lookUp(field)));
    return fields.every((field) => !this.files[field] || (this.files[field].id && !this.files[field].isGone));
  }

  /** Another owner can neither use nor see the files and the job. */
  passTo(owner) {
    for (const field of Object.keys(this.files)) this.setFile(field, null);
    this.update({ owner, jobId: null, hubToken: "" });
  }

  async #upload(field, file, signal) {
    const note = (state) => {
      if (!signal.aborted) this.#noteFile(field, { name: file.name, sizeBytes: file.size, ...state });
    };
    note({ done: 0 });
    try {
      if (file.size === 0) throw new Error("This file is empty. Choose another.");
      const stored = await upload(file, (done) => note({ done }), signal);
      note({ id: stored.id });
    } catch (error) {
      note({ error: { message: error.message, code: error.code } });
    }
  }

  async #lookUp(field) {
    const id = this.files[field]?.id;
    if (!id) return;
    const stored = await find(filePath(id));
    if (this.files[field]?.id !== id) return;
    const known = stored ? { name: stored.name, sizeBytes: stored.size_bytes } : { isGone: true };
    this.#noteFile(field, { ...this.files[field], ...known });
  }

  #noteFile(field, file) {
    const files = { ...this.files, [field]: file };
    if (!file) delete files[field];
    this.update({ files });
  }
}

function restored(saved) {
  for (const file of Object.values(saved.files)) {
    if (!file.id) file.error = { message: "The upload did not finish. Choose the file again." };
  }
  return Object.assign(new Draft(), saved);
}

let drafts = JSON.parse(sessionStorage.getItem(ITEM) ?? "[]").map(restored);

function save() {
  sessionStorage.setItem(ITEM, JSON.stringify(drafts.map(({ hubToken, ...kept }) => kept)));
}

/** The draft that this history entry showed before; else one from the same address that started no job; else null. */
export function findDraft(entry, origin, owner) {
  const draft =
    drafts.findLast((each) => each.entries.includes(entry)) ??
    drafts.findLast((each) => each.origin === origin && each.owner === owner && !each.jobId);
  if (!draft) return null;
  if (draft.owner !== owner) draft.passTo(owner);
  draft.update({ entries: [...new Set([...draft.entries, entry])] });
  return draft;
}

export function newDraft(entry, origin, owner, given) {
  const draft = new Draft();
  drafts = [...drafts.slice(1 - MOST_DRAFTS), draft];
  const files = Object.fromEntries(Object.entries(fileIdsOf(given)).map(([field, id]) => [field, { id }]));
  draft.update({ owner, origin, entries: [entry], given, values: valuesOf(given), files });
  return draft;
}

export function dropDraft(draft) {
  drafts = drafts.filter((each) => each !== draft);
  draft.passTo(null);
}

addEventListener("keyforgotten", () => {
  drafts.forEach(dropDraft);
  sessionStorage.clear();
});
