// The frame around the pages: the links, the key, and the offline notice.

import { get } from "./api.js";
import { ComparePage } from "./compare.js";
import { connection } from "./connection.js";
import { NewJobPage } from "./form/page.js";
import { JobPage } from "./job/page.js";
import { JobsPage } from "./jobs.js";
import { KeyPrompt } from "./key-prompt.js";
import { BackToJobs, Button, Empty, LoadState } from "./parts.js";
import { usePolled } from "./requests.js";
import { route } from "./router.js";
import { session } from "./session.js";
import { StoragePage } from "./storage.js";
import { html, render, useStore, useTitle } from "./view.js";
import { WorkersPage } from "./workers.js";

const LINKS = { jobs: "Jobs", new: "New job", storage: "Storage", workers: "Workers" };
const PAGES = new Map([
  ["jobs", JobsPage],
  ["new", NewJobPage],
  ["compare", ComparePage],
  ["storage", StoragePage],
  ["workers", WorkersPage],
]);
const HEARTBEAT_MS = 4000;

function NoSuchPage() {
  useTitle("No such page");
  return html`<${Empty} title="There is no such page"><${BackToJobs} /><//>`;
}

function Links({ owner }) {
  const link = ([section, label]) =>
    html`<a href="#/${section}" aria-current=${section === route.section ? "page" : null}>${label}</a>`;
  return html`
    <nav aria-label="Pages">
      <a class="brand" href="#/"><img src="static/icon.svg" alt="" width="26" height="26" /><span>evoprune</span></a>
      ${Object.entries(LINKS).map(link)}
      ${session.key && html`
        <div class="owner">
          <span class="muted" title="The key's owner">${owner}</span>
          <${Button} class="small" onClick=${() => session.forget()}>Forget key<//>
        </div>`}
    </nav>`;
}

function Frame({ owner, children }) {
  const { isAway } = useStore(connection);
  return html`
    <header class="top"><${Links} owner=${owner} /></header>
    ${isAway && html`
      <div id="offline" role="alert">
        The server does not answer, so what you see may be out of date. Trying again…
      </div>`}
    <main class="stack" tabindex="-1">${children}</main>`;
}

function Locked() {
  usePolled(() => get("readyz"), HEARTBEAT_MS);
  return html`<${Frame}><${KeyPrompt} /><//>`;
}

/** The usage is also the heartbeat, by which every page notices an outage, its end, and a revoked key. */
function Unlocked() {
  const polled = usePolled(() => get("v1/usage"), HEARTBEAT_MS);
  const usage = polled.data;
  if (!usage) return html`<${Frame}><${LoadState} ...${polled} /><//>`;
  const Page = route.section === "jobs" && route.id ? JobPage : (PAGES.get(route.section) ?? NoSuchPage);
  return html`
    <${Frame} owner=${usage.owner}>
      <${Page} key=${route.entry} id=${route.id} query=${route.query} usage=${usage} refreshUsage=${polled.refresh} />
    <//>`;
}

/** All that is shown belongs to one key, and goes with it. */
function App() {
  useStore(route);
  const { key, isLocked } = useStore(session);
  return html`<${isLocked ? Locked : Unlocked} key=${key} />`;
}

render(html`<${App} />`, document.getElementById("app"));
