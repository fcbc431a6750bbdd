// Numbers and times in words.

import { h } from "./dom.js";

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(Math.round(seconds), 1)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return seconds < 48 * 3600 ? `${(seconds / 3600).toFixed(1)} h` : `${Math.round(seconds / 86400)} days`;
}

export const secondsBetween = (start, end) => (new Date(end) - new Date(start)) / 1000;

export function ago(time, now = Date.now()) {
  const words = `${duration(secondsBetween(time, now))} ago`;
  return h("time", { datetime: time, title: new Date(time).toLocaleString() }, words);
}

/** A running job's share done and time left. */
export function progressWords({ progress }) {
  const left = progress.seconds_left ? `, about ${duration(progress.seconds_left)} left` : "";
  return `${Math.floor(100 * (progress.done ?? 0))}%${left}`;
}

export const progressBar = (job) => h("progress", { max: 1, value: job.progress.done ?? 0, "aria-label": "Progress" });
