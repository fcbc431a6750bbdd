// The devices of the live schedulers.

import { get, jobPath, poll } from "./api.js";
import { badge, empty, fill, h, jobLink, setTitle, table } from "./dom.js";
import { ago } from "./format.js";

export async function workersPage({ root, signal }) {
  setTitle("Workers");
  const [count, list, names] = [h("p.muted", "Loading…"), h("div"), new Map()];
  root.append(h("header", h("h1", "Workers"), count), list);

  function row({ device, id, status, host, job_id: jobId, heartbeat_at: heartbeat }) {
    const job = jobId ? jobLink(jobId, names.get(jobId)) : status === "busy" && "another owner's job";
    return [[h("strong", device), h("code", id)], badge(status), job, host, h("span.muted", ago(heartbeat))];
  }

  await poll(signal, 2000, async () => {
    const { data } = await get("v1/workers");
    for (const { job_id: id } of data) {
      if (id && !names.has(id)) names.set(id, await get(jobPath(id)).then((job) => job.name, () => id));
    }
    const free = data.filter((each) => each.status === "free").length;
    fill(count, data.length > 0 && `${free} of ${data.length} device${data.length > 1 ? "s" : ""} free`);
    const start = h("p.muted", "Jobs wait until one is. Start it with ", h("code", "evoprune scheduler"), " on the same database and store.");
    const columns = ["device", "status", "job", "host", "heartbeat"];
    fill(list, data.length ? h("div.card", table("table.list", columns, data.map(row))) : empty("No scheduler is running", start));
  });
}
