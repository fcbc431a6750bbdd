// The public API, with the user's key. It says on `signals` when the server is away or wants a key.

import { h } from "./dom.js";

const KEY = "evoprune-api-key";
const AWAY = "The server does not answer. Check the connection, and try again.";
export const signals = new EventTarget();
export const storedKey = () => localStorage.getItem(KEY);
export const storeKey = (key) => (key ? localStorage.setItem(KEY, key) : localStorage.removeItem(KEY));
export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;
const authorization = () => (storedKey() ? { Authorization: `Bearer ${storedKey()}` } : {});

export class ApiError extends Error {
  /** A status of 0 means that there was no answer. */
  constructor(status, problem) {
    super(problem?.detail ?? (status ? `The server answered ${status}. Try again.` : AWAY));
    Object.assign(this, { status, errors: problem?.errors ?? [], passing: [0, 502, 503, 504].includes(status) });
    if (this.passing) signals.dispatchEvent(new Event("offline"));
    if (status === 401) signals.dispatchEvent(new Event("locked"));
  }
}

async function send(method, path, { body, headers, signal } = {}, read = (response) => response.json()) {
  const all = { ...authorization(), ...headers, ...(body && { "Content-Type": "application/json" }) };
  try {
    const response = await fetch(path, { method, headers: all, body: body && JSON.stringify(body), signal, cache: "no-store" });
    if (!response.ok) throw new ApiError(response.status, await response.json().catch(() => null));
    signals.dispatchEvent(new Event("online"));
    return response.status === 204 ? null : await read(response);
  } catch (error) {
    throw error instanceof ApiError ? error : new ApiError(0);
  }
}

export function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return send("GET", `${path}?${new URLSearchParams(given)}`, { signal: AbortSignal.timeout(20_000) });
}

export const post = (path, body, headers) => send("POST", path, { body, headers });
export const remove = (path) => send("DELETE", path);

/** Only XMLHttpRequest tells how much has been sent. */
export function upload(file, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `v1/files?${new URLSearchParams({ name: file.name })}`);
    const headers = { ...authorization(), "Content-Type": "application/octet-stream" };
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded / file.size);
    request.onload = () => (request.status === 201 ? resolve(request.response) : reject(new ApiError(request.status, request.response)));
    request.onerror = () => reject(new ApiError(0));
    request.onabort = () => resolve(null);
    signal.addEventListener("abort", () => request.abort());
    request.send(file);
  });
}

/** A link cannot carry the key, so with one the file is fetched first. */
export async function downloadWithKey(link) {
  const href = URL.createObjectURL(await send("GET", link.href, {}, (response) => response.blob()));
  h("a", { href, download: link.download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Call `step` until it returns false or the page is left. An outage is waited out, and other errors are thrown. */
export async function poll(signal, milliseconds, step) {
  while (!signal.aborted) {
    try {
      if ((await step()) === false) return;
    } catch (error) {
      if (!error.passing) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, document.hidden ? 5 * milliseconds : milliseconds));
  }
}
