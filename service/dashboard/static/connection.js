// Whether the server answers, and what time it is there.

import { Store } from "./view.js";

const CLOCK_TOLERANCE_MS = 2000; // The Date header has whole seconds, and may itself be a second old.

class Connection extends Store {
  isAway = false;
  #aheadMs = 0;

  setAway(isAway) {
    if (isAway !== this.isAway) this.update({ isAway });
  }

  setClock(dateHeader) {
    const aheadMs = Date.parse(dateHeader) + 1000 - Date.now();
    if (Math.abs(aheadMs - this.#aheadMs) > CLOCK_TOLERANCE_MS) this.#aheadMs = aheadMs;
  }

  now() {
    return Date.now() + this.#aheadMs;
  }
}

export const connection = new Connection();
