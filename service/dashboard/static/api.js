// The public API, with the user's key.

import { connection } from "./connection.js";
import { session } from "./session.js";

const AWAY_STATUSES = [0, 502, 503, 504];
const SLOW_MS = 4000; // A read that takes longer is reported as an outage, but is still waited for.
const READ_LIMIT_MS = 20_000;
const WRITE_LIMIT_MS = 60_000;

export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;
export const filePath = (id) => `v1/files/${encodeURIComponent(id)}`;

export class ApiError extends Error {
  /** A status of 0 means that there was no answer. */
  constructor(status, problem) {
    const plain = status ? `The server answered ${status}.` : "The server does not answer. Check the connection.";
    super(problem?.detail ?? plain);
    this.status = status;
    this.code = problem?.code;
    this.errors = problem?.errors ?? [];
    this.isOutage = AWAY_STATUSES.includes(status);
    this.mayPass = status === 0 || status >= 500;
  }
}

function authorization(key) {
  return key ? { Authorization: `Bearer ${key}` } : {};
}

function noteAnswer(status, key) {
  connection.setAway(AWAY_STATUSES.includes(status));
  if (status === 401) session.refuse(key);
}

async function send(method, path, { body, headers, key = session.key } = {}) {
  const isRead = method === "GET";
  const options = {
    method,
    headers: { ...authorization(key), ...headers },
    cache: "no-store",
    signal: AbortSignal.timeout(isRead ? READ_LIMIT_MS : WRITE_LIMIT_MS),
  };
  if (body) {
    options.body = JSON.stringify(body);
    options.headers["Content-Type"] = "application/json";
  }
  const slow = isRead ? setTimeout(() => connection.setAway(true), SLOW_MS) : null;
  let response, answer;
  try {
    response = await fetch(path, options);
    connection.setClock(response.headers.get("Date"));
    if (!response.ok) answer = await response.json().catch(() => null);
    else if (response.status !== 204) answer = await response.json();
  } catch {
    noteAnswer(0, key);
    throw new ApiError(0);
  } finally {
    clearTimeout(slow);
  }
  noteAnswer(response.status, key);
  if (!response.ok) throw new ApiError(response.status, answer);
  return answer;
}

/** Empty values are left out, and a list repeats its name. */
export function withQuery(path, values) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(values)) {
    for (const each of [value].flat()) {
      if (each != null && each !== "") query.append(name, each);
    }
  }
  return query.size ? `${path}?${query}` : path;
}

export const get = (path, query = {}) => send("GET", withQuery(path, query));
export const post = (path, body, headers) => send("POST", path, { body, headers });
export const patch = (path, body) => send("PATCH", path, { body });
export const remove = (path) => send("DELETE", path);
export const tryKey = (key) => send("GET", "v1/usage", { key });

/** Null where the server has no such thing. */
export async function find(path, query) {
  try {
    return await get(path, query);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

/** Only XMLHttpRequest tells how much has been sent. */
export async function upload(file, onProgress, signal) {
  const key = session.key;
  await get("v1/files/room", { size_bytes: file.size });
  signal.throwIfAborted();
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", withQuery("v1/files", { name: file.name }));
    const headers = { ...authorization(key), "Content-Type": "application/octet-stream" };
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded / file.size);
    request.onload = request.onerror = () => {
      noteAnswer(request.status, key);
      if (request.status === 201) resolve(request.response);
      else reject(new ApiError(request.status, request.response));
    };
    request.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => request.abort());
    request.send(file);
  });
}
