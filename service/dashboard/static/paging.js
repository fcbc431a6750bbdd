// Lists that come a page at a time. `cursors` has the last id of each page before the one shown.

import { find } from "./api.js";
import { Button } from "./parts.js";
import { html } from "./view.js";

const PAGE_SIZE = 20;

/** A page that has become empty, or began after a row that was deleted, gives way to the one before it. */
export async function loadPage(path, query, cursors) {
  const page = await find(path, { ...query, after: cursors.at(-1), limit: PAGE_SIZE });
  if (cursors.length > 0 && !page?.data.length) return loadPage(path, query, cursors.slice(0, -1));
  return { rows: page.data, hasMore: page.has_more, cursors };
}

export function Paging({ page: { rows, hasMore, cursors }, onTurn }) {
  if (cursors.length === 0 && !hasMore) return null;
  return html`
    <div class="row">
      <${Button} isOff=${cursors.length === 0} onClick=${() => onTurn(cursors.slice(0, -1))}>Newer<//>
      <${Button} isOff=${!hasMore} onClick=${() => onTurn([...cursors, rows.at(-1).id])}>Older<//>
      <span class="muted">Page ${cursors.length + 1}</span>
    </div>`;
}
