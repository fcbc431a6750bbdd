// Checking a submission on the server before it becomes a job.
//
// An outcome has `errors`, each with the `field` that it is about, if any. It may also have `findings`, or an
// `obstacle`, which says why the check could not finish though the input may be right.

import { get, post } from "../api.js";
import { GOAL_FIELDS, SERVER_FIELDS } from "./values.js";

const POLL_MS = 400;
const NO_CODE = "This server runs no code of yours. Choose another source, or have it started with --allow-code.";

function without(submission, fields) {
  return Object.fromEntries(Object.entries(submission).filter(([name]) => !fields.includes(name)));
}

/** Submissions with the same `checkedPart` have the same check, and those with the same `inputPart` load the same. */
export const checkedPart = (submission) => JSON.stringify(without(submission, SERVER_FIELDS));
export const inputPart = (submission) => JSON.stringify(without(submission, [...SERVER_FIELDS, ...GOAL_FIELDS]));
export const hasPassed = (outcome) => Boolean(outcome.findings) && outcome.errors.length === 0;

export function errorsOfRefusal(error) {
  if (error.code === "code-refused") return [{ field: "source", detail: NO_CODE }];
  return error.errors?.length ? error.errors : [{ detail: error.message }];
}

/** Of a job or a check that has failed. */
export function errorOfFailure({ error, error_field: field }) {
  const named = field && error.startsWith(`${field}: `);
  return { field, detail: named ? error.slice(field.length + 2) : error };
}

async function waitFor(check, signal, onProgress) {
  let latest = check;
  while (["queued", "running"].includes(latest.status)) {
    onProgress(latest);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    signal.throwIfAborted();
    latest = await get(`v1/checks/${check.id}`);
    if (latest.status === "queued" && (await get("v1/workers")).data.length === 0) {
      throw new Error("No scheduler is running. A job would wait for one.");
    }
  }
  return latest;
}

async function checkOnce(submission, headers, signal, onProgress) {
  if (signal.aborted) return { errors: [], obstacle: "The check was cancelled." };
  let check;
  try {
    check = await post("v1/checks", submission, headers);
  } catch (error) {
    if (error.mayPass || error.code === "queue-full") return { errors: [], obstacle: error.message };
    return { errors: errorsOfRefusal(error), isRefusal: true };
  }
  try {
    check = await waitFor(check, signal, onProgress);
  } catch (error) {
    // No one will read it, and it would hold up the next.
    post(`v1/checks/${check.id}/cancel`).catch(() => null);
    return { errors: [], obstacle: error.message };
  }
  if (check.status === "succeeded") return { errors: [], findings: check.findings };
  if (check.error_kind === "bad-input") return { errors: [errorOfFailure(check)] };
  return { errors: [], obstacle: check.error ?? check.message };
}

/**
 * The form has two fields for the spec's one `budget`. So after an error about it, the check is repeated without the
 * further budgets, and then without any. That tells which is wrong, and finds the budgets that would do.
 * `onProgress` gets the check that is under way, and the errors that are certain by then.
 */
export async function checkSubmission(submission, headers, signal, onProgress) {
  let remaining = submission;
  let blamed = [];
  let certain = [];
  for (;;) {
    const outcome = await checkOnce(remaining, headers, signal, (check) => onProgress(check, certain));
    const error = remaining.budget && outcome.errors.find(({ field }) => field === "budget");
    if (!error) return { ...outcome, errors: [...blamed, ...outcome.errors] };
    const hasFurther = remaining.budget.length > 1;
    blamed = [{ field: hasFurther ? "further" : "budget", detail: error.detail }];
    certain = outcome.isRefusal || !hasFurther ? blamed : [];
    if (hasFurther) remaining = { ...remaining, budget: remaining.budget.slice(0, 1) };
    else remaining = without(remaining, ["budget", "confidence"]);
  }
}
