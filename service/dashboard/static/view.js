// The rendering library. In an `html` template, a string only ever becomes text or an attribute's value.

import htm from "./vendor/htm.module.js";

export const { render } = window.preact;
export const { useEffect, useLayoutEffect, useMemo, useRef, useState } = window.preactHooks;
export const html = htm.bind(window.preact.h);

/** State that outlives the components that show it. */
export class Store {
  #listeners = new Set();

  update(changes) {
    Object.assign(this, changes);
    this.#listeners.forEach((listener) => listener());
  }

  /** Returns the function that ends the listening. */
  listen(listener) {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }
}

/** Renders the component again whenever the store is updated. */
export function useStore(store) {
  const [, setVersion] = useState(0);
  useLayoutEffect(() => store.listen(() => setVersion((version) => version + 1)), [store]);
  return store;
}

export function useTitle(text) {
  useLayoutEffect(() => {
    document.title = `${text} - evoprune`;
  }, [text]);
}
