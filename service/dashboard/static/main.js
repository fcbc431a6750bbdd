// Which page is shown, the key, and the offline notice.

import { get, signals, storeKey, storedKey } from "./api.js";
import { empty, failure, h, setTitle } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { newJobPage } from "./new-job.js";
import { workersPage } from "./workers.js";

const main = document.querySelector("main");
const [offline, forget] = ["offline", "forget"].map((id) => document.getElementById(id));
let leaving = null;

function open(section) {
  const first = leaving === null;
  leaving?.abort();
  leaving = new AbortController();
  forget.hidden = !storedKey();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  const root = h("div.stack");
  main.replaceChildren(root);
  if (!first) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  return { root, signal: leaving.signal };
}

async function route() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, id] = (path || "jobs").split("/");
  const { root, signal } = open(section);
  const page = new Map([["jobs", id ? jobPage : jobsPage], ["new", newJobPage], ["workers", workersPage]]).get(section);
  const back = h("p", h("a", { href: "#/jobs" }, "Back to the jobs"));
  try {
    if (page) await page({ root, signal, id, query: new URLSearchParams(query) });
    else root.append(empty("There is no such page", back));
  } catch (error) {
    if (error.status === 404) root.replaceChildren(empty("Not found", h("p.muted", "It may have been deleted, or belong to another key."), back));
    else root.replaceChildren(failure(error.message), back);
  }
}

function askForKey() {
  if (document.getElementById("key")) return;
  const refused = storedKey() !== null;
  storeKey(null);
  // A form that is being filled in waits behind the question, with its uploads.
  const waiting = main.querySelector("form.stack");
  const root = waiting ? main.appendChild(h("div.stack")) : open("key").root;
  if (waiting) waiting.hidden = true;
  const input = h("input", { id: "key", type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*", title: "The key alone, as it was printed" });
  const onsubmit = (event) => {
    event.preventDefault();
    storeKey(input.value.trim());
    if (!waiting) return route();
    root.remove();
    [waiting.hidden, forget.hidden] = [false, false];
    waiting.querySelector("button.primary").focus();
  };
  const help = h("p.muted", "The server's operator makes one with ", h("code", "evoprune keys create NAME"), ". It is kept in this browser until you choose Forget key.");
  const field = h("div.field", h("label", { for: "key" }, "API key"), input);
  root.append(h("form.card.narrow", { onsubmit }, h("h1", "This server needs an API key"), refused && failure("That key is unknown or revoked."), field, help, h("button.primary", "Use this key")));
  setTitle("API key");
  input.focus();
}

signals.addEventListener("offline", () => (offline.hidden = false));
setInterval(() => offline.hidden || get("readyz").catch(() => null), 3000); // for pages that ask for nothing more
signals.addEventListener("online", () => (offline.hidden = true));
signals.addEventListener("locked", () => {
  offline.hidden = true;
  askForKey();
});
forget.addEventListener("click", () => {
  storeKey(null);
  route();
});
addEventListener("hashchange", route);
route();
