// Numbers and times in words.

export function bytes(count) {
  const rounded = Number(count.toPrecision(3));
  const power = Math.min(Math.floor(Math.log10(Math.max(rounded, 1)) / 3), 4);
  return `${Number((rounded / 1000 ** power).toPrecision(3))} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(Math.round(seconds), 1)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return seconds < 48 * 3600 ? `${(seconds / 3600).toFixed(1)} h` : `${Math.round(seconds / 86400)} days`;
}

export const secondsBetween = (start, end) => (new Date(end) - new Date(start)) / 1000;
export const number = (count) => count.toLocaleString("en");
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;

/** Only a plain first word gets a capital, not a file's name or a budget. */
export const sentence = (text) => text.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());

/** A running job's share done and time left. */
export function progressWords({ progress }) {
  const left = progress.seconds_left ? `, about ${duration(progress.seconds_left)} left` : "";
  return `${Math.floor(100 * (progress.done ?? 0))}%${left}`;
}

/**
 * The server quotes an upload by its id, and a job by the path FILE_ID/NAME, in which NAME has only ASCII letters.
 * The user knows only the name that they gave it. `names` has those by id.
 */
export function withFileNames(text, names) {
  const named = (_, id, nameInPath) => names[id] ?? nameInPath ?? "(deleted file)";
  return text.replace(/\b(file_[0-9a-f]{20})\b(?:\/([\w.-]*\w))?/g, named);
}
