// Building pages. Strings only ever become text nodes and attribute values, never markup.

/** h("a.button", {href, onclick}, ...children). Attributes and children that are false or missing are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => [children].flat(Infinity).filter((child) => child !== false && child != null && child !== "");

/** Give an element new children. Equal ones stay, and the keyboard's focus moves to the one with the same data-key. */
export function fill(element, ...children) {
  const fresh = h("div", present(children));
  fresh.normalize();
  element.normalize();
  const [before, after] = [element.childNodes, fresh.childNodes];
  if (before.length === after.length && [...after].every((node, index) => node.isEqualNode(before[index]))) return;
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren(...after);
  if (key) [...element.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key)?.focus({ preventScroll: true });
}

export const badge = (word) => h(`span.badge.${word}`, word);
export const card = (title, ...children) => h("section.card", h("h2", title), children);
export const empty = (title, ...children) => h("div.card.empty", h("h2", title), children);
export const failure = (message) => h("p.notice.failed", { role: "alert" }, message);
export const scroll = (label, child) => h("div.scroll", { tabindex: 0, role: "group", "aria-label": label }, child);
export const jobLink = (id, text) => h("a", { href: `#/jobs/${encodeURIComponent(id)}`, "data-key": id }, text);

export function table(selector, columns, rows) {
  const head = h("thead", h("tr", columns.map((column) => h("th", { scope: "col" }, column))));
  return h(selector, head, h("tbody", rows.map((row) => h("tr", row.map((cell) => h("td", cell))))));
}

export function setTitle(text) {
  document.title = `${text} - evoprune`;
}
