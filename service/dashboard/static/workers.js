// The devices of the live schedulers.

import { find, get, jobPath } from "./api.js";
import { counted } from "./format.js";
import { Ago, Badge, Empty, JobLink, LoadState, Table } from "./parts.js";
import { usePolled } from "./requests.js";
import { html, useMemo, useTitle } from "./view.js";

const POLL_MS = 2000;

/** `names` keeps the jobs' names from one poll to the next. */
async function loadDevices(names) {
  const { data: devices } = await get("v1/workers");
  for (const { job_id: id } of devices) {
    if (id && !names.has(id)) names.set(id, (await find(jobPath(id)))?.name ?? id);
  }
  return devices;
}

function Row({ device, jobName }) {
  const others = device.status === "busy" && "another owner's job";
  return html`
    <tr>
      <td><strong>${device.device}</strong><code>${device.id}</code></td>
      <td><${Badge} word=${device.status} /></td>
      <td>${device.job_id ? html`<${JobLink} id=${device.job_id} name=${jobName} />` : others}</td>
      <td>${device.host}</td>
      <td class="muted"><${Ago} time=${device.heartbeat_at} /></td>
    </tr>`;
}

function summary(devices, usage) {
  const free = devices.filter((each) => each.status === "free").length;
  const own = usage.max_devices ? ` You hold ${usage.devices} of the ${usage.max_devices} that you may have.` : "";
  return `${free} of ${counted(devices.length, "device")} free.${own}`;
}

export function WorkersPage({ usage }) {
  useTitle("Workers");
  const names = useMemo(() => new Map(), []);
  const polled = usePolled(() => loadDevices(names), POLL_MS);
  const devices = polled.data;
  const row = (device) => html`<${Row} key=${device.id} device=${device} jobName=${names.get(device.job_id)} />`;
  return html`
    <header><h1>Workers</h1>${devices?.length > 0 && html`<p class="muted">${summary(devices, usage)}</p>`}</header>
    <${LoadState} ...${polled} />
    ${devices?.length === 0 && html`
      <${Empty} title="No scheduler is running">
        <p class="muted">
          Jobs wait until one is. Start it with <code>evoprune scheduler</code> on the same database and store.
        </p>
      <//>`}
    ${devices?.length > 0 && html`
      <div class="card">
        <${Table} kind="list" columns=${["device", "status", "job", "host", "heartbeat"]}>${devices.map(row)}<//>
      </div>`}`;
}
