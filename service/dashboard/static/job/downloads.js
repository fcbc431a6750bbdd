// A finished job's files.

import { jobPath, post, withQuery } from "../api.js";
import { bytes } from "../format.js";
import { ActionError, Card, TextTable } from "../parts.js";
import { useAction } from "../requests.js";
import { session } from "../session.js";
import { html } from "../view.js";

/** A link cannot carry the key. With a ticket in its place, the browser streams the file to disk as it does any. */
async function downloadByTicket(path, fileName) {
  const { ticket } = await post(path);
  const link = document.createElement("a");
  link.href = withQuery(path, { ticket });
  link.download = fileName;
  link.click();
}

/** `descriptions` has the files in the order in which they are listed. */
export function Downloads({ job, descriptions }) {
  const action = useAction();

  function row({ name, size_bytes: size }) {
    const path = `${jobPath(job.id)}/artifacts/${name.split("/").map(encodeURIComponent).join("/")}`;
    const fileName = name.split("/").at(-1);
    function download(event) {
      if (!session.key) return;
      event.preventDefault();
      action.run(() => downloadByTicket(path, fileName));
    }
    const link = html`<a href=${path} download=${fileName} onClick=${download}>${name}</a>`;
    return [html`${link}<div class="muted">${descriptions[name]}</div>`, html`<span class="size">${bytes(size)}</span>`];
  }

  const order = Object.keys(descriptions);
  const rank = ({ name }) => (order.includes(name) ? order.indexOf(name) : order.length);
  const rows = job.artifacts.toSorted((a, b) => rank(a) - rank(b)).map(row);
  return html`
    <${Card} title="Downloads">
      <${TextTable} title="Downloads" columns=${["file", "size"]} rows=${rows} numbers />
      <${ActionError} error=${action.error} />
    <//>`;
}
