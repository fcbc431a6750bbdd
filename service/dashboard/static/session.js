// The API key, which all tabs share.

import { Store } from "./view.js";

const ITEM = "evoprune-api-key";

class Session extends Store {
  key = localStorage.getItem(ITEM);
  isLocked = false; // The server has refused `key`, or wants one.

  use(key) {
    localStorage.setItem(ITEM, key);
    this.update({ key, isLocked: false });
  }

  forget() {
    localStorage.removeItem(ITEM);
    this.follow(null);
  }

  /** A refusal may arrive late, and says nothing about a key that was entered since. */
  refuse(key) {
    if (key === this.key) this.update({ isLocked: true });
  }

  follow(key) {
    if (key === this.key) return;
    if (key === null) dispatchEvent(new Event("keyforgotten"));
    this.update({ key, isLocked: false });
  }
}

export const session = new Session();

addEventListener("storage", (event) => {
  const concernsKey = event.key === ITEM || event.key === null; // Null means that all was cleared.
  if (event.storageArea === localStorage && concernsKey) session.follow(event.newValue);
});
// A page hears no events while it is in the browser's back-forward cache.
addEventListener("pageshow", () => session.follow(localStorage.getItem(ITEM)));
