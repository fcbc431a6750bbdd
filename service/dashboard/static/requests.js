// Requests as components use them: data that is kept fresh, and actions that may fail.

import { useLayoutEffect, useRef, useState } from "./view.js";

const RETRY_MS = 1500;
const HIDDEN_TAB_FACTOR = 5;

/**
 * Calls `load` at once, whenever `inputs` change, and then after each pause.
 * `pauseMs` is a number, null for no repeat, or a function from the data to either. A server's failure is retried.
 * The data stays while a later call fails. `refresh` loads at once, and drops any answer that is still on its way.
 */
export function usePolled(load, pauseMs, inputs = []) {
  const [state, setState] = useState({ data: null, error: null });
  const refresh = useRef(null);

  useLayoutEffect(() => {
    let turn = 0;
    let timer = null;

    async function step() {
      const ownTurn = ++turn;
      clearTimeout(timer);
      let pause;
      try {
        const data = await load();
        if (ownTurn !== turn) return;
        setState({ data, error: null });
        pause = typeof pauseMs === "function" ? pauseMs(data) : pauseMs;
      } catch (error) {
        if (ownTurn !== turn) return;
        setState(({ data }) => ({ data: error.mayPass ? data : null, error }));
        pause = error.mayPass ? RETRY_MS : null;
      }
      if (pause !== null) timer = setTimeout(step, document.hidden ? HIDDEN_TAB_FACTOR * pause : pause);
    }

    refresh.current = step;
    step();
    return () => {
      turn++;
      clearTimeout(timer);
      refresh.current = async () => {};
    };
  }, inputs);

  return { ...state, refresh: () => refresh.current() };
}

/** `run(action)` does nothing while an earlier action is under way, and keeps an action's error. */
export function useAction() {
  const [state, setState] = useState({ isBusy: false, error: null });
  const isBusy = useRef(false);

  async function run(action) {
    if (isBusy.current) return;
    isBusy.current = true;
    setState({ isBusy: true, error: null });
    let error = null;
    try {
      await action();
    } catch (thrown) {
      error = thrown;
    }
    isBusy.current = false;
    setState({ isBusy: false, error });
  }

  return { ...state, run };
}
