// The uploaded files that a job names.

import { get, jobPath } from "../api.js";

const ROLES = {
  model: "model",
  weights: "weights",
  data: "validation data",
  train: "training data",
  test: "test data",
  holdout: "held-out data",
  vocabulary: "vocabulary",
  rates: "rates",
};
const FILE_ID = /^file_[0-9a-f]+/;

/** Each has its `role`, `id` and `name`. One with no name has been deleted. */
export function inputsOf(job) {
  const inputs = [];
  for (const [field, role] of Object.entries(ROLES)) {
    for (const value of [job.spec[field]].flat()) {
      const id = typeof value === "string" && value.match(FILE_ID)?.[0];
      if (id) inputs.push({ role, id, name: job.file_names[id] });
    }
  }
  return inputs;
}

/** Says which files have been deleted, or is null. */
export function missingInputs(job) {
  const roles = [...new Set(inputsOf(job).filter((input) => !input.name).map((input) => input.role))];
  if (roles.length === 0) return null;
  const listed = new Intl.ListFormat("en").format(roles);
  return `This job's ${listed} ${roles.length > 1 ? "files have" : "file has"} been deleted from the server.`;
}

/** Runs an action that needs the job's files. If the server refuses it for want of one, the error says which. */
export async function needingInputs(job, remedy, action) {
  try {
    return await action();
  } catch (error) {
    const isRefusal = ["bad-input", "conflict"].includes(error.code);
    const missing = isRefusal && missingInputs(await get(jobPath(job.id)));
    throw missing ? new Error(`${missing} ${remedy}`) : error;
  }
}
