// Sending a job.

import { post } from "./api.js";
import { randomId } from "./router.js";

const UNANSWERED = "evoprune-unanswered:";

export const comesFromHub = (model) => /^(hf|timm):/i.test(model ?? "");

/** A header with other characters makes fetch fail, which would look like an outage. */
export function hubTokenError(token) {
  return /^[!-~]*$/.test(token.trim()) ? null : "The token holds characters that no token has. Copy it again.";
}

/** The token is sent as a header, so it is in no spec, and no later form is filled in with it. */
export function hubHeaders(model, token) {
  if (!comesFromHub(model) || !token.trim()) return {};
  if (hubTokenError(token)) throw new Error(hubTokenError(token));
  return { "Hub-Token": token.trim() };
}

/** Until the server has answered with the job, the same submission has the same key, and so makes no second job. */
export async function submitOnce(submission, hubToken) {
  const item = UNANSWERED + JSON.stringify(submission);
  const key = sessionStorage.getItem(item) ?? randomId();
  sessionStorage.setItem(item, key);
  const job = await post("v1/jobs", submission, { "Idempotency-Key": key, ...hubHeaders(submission.model, hubToken) });
  sessionStorage.removeItem(item);
  return job;
}
