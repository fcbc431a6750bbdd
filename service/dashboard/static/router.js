// The address after the #, and each history entry's place on its page.

import { withQuery } from "./api.js";
import { Store, useLayoutEffect } from "./view.js";

export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
export const jobAddress = (id) => `#/jobs/${encodeURIComponent(id)}`;

const scrolls = new Map();

function currentAddress() {
  if (!history.state?.entry) history.replaceState({ entry: randomId() }, "");
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [section, id] = (path || "jobs").split("/");
  return { entry: history.state.entry, section, id, query: new URLSearchParams(query) };
}

/** Has `section`, `id` and `query`. Its `entry` names the history entry, and is the same after Back or a reload. */
export const route = Object.assign(new Store(), currentAddress());

/** Notes a page's own state in its address, with no new history entry. */
export function replaceQuery(values) {
  history.replaceState(history.state, "", withQuery(`#/${route.section}`, values));
  route.update(currentAddress());
}

/** After Back, scrolls to where the user was, once the page has its content. */
export function useRestoredScroll(isReady) {
  useLayoutEffect(() => {
    if (isReady && scrolls.has(route.entry)) scrollTo(0, scrolls.get(route.entry));
  }, [isReady]);
}

history.scrollRestoration = "manual"; // The browser would try before the content has come.
addEventListener("popstate", () => {
  scrolls.set(route.entry, scrollY);
  route.update(currentAddress());
  scrollTo(0, 0);
  document.querySelector("main").focus({ preventScroll: true });
});
