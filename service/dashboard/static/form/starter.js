// Takes a draft through its uploads and its check to a job, and knows what is wrong with it.

import { jobAddress } from "../router.js";
import { hubHeaders, submitOnce } from "../submitting.js";
import { Store } from "../view.js";
import { checkedPart, checkSubmission, errorsOfRefusal, hasPassed, inputPart } from "./check.js";
import {
  fileFieldsInUse,
  GOAL_FIELDS,
  localErrors,
  modelField,
  numberRule,
  otherFields,
  submissionOf,
} from "./values.js";

// Leaving a field by a click on Start must not move the button away before the click has ended.
const UNASKED_CHECK_DELAY_MS = 400;

export class Starter extends Store {
  errors = []; // each with its `detail`, and the form's `field` if it is about one
  complaints = 0; // how often the user asked for something and got errors
  check = null; // the latest: its `submission`, and its `progress` or its `outcome`
  #start = null; // stands for the press of Start that is being carried out
  #draft;
  #schemas;
  #submission;
  #known = null; // the latest `findings`, and the `inputs` that they are about
  #isOpen = true;
  #timer = null;

  constructor(draft, schemas, usage) {
    super();
    this.#draft = draft;
    this.#schemas = schemas;
    this.#submission = () => submissionOf(draft, schemas, usage);
  }

  get isStarting() {
    return this.#start !== null;
  }

  /** Whether the latest check is for the present values. */
  get isCheckCurrent() {
    if (this.check?.hubToken !== this.#draft.hubToken) return false;
    return checkedPart(this.check.submission) === checkedPart(this.#submission());
  }

  /** What a check found out about the present model and data, though the goal may have changed since. */
  get findings() {
    return this.#known?.inputs === inputPart(this.#submission()) ? this.#known.findings : null;
  }

  /** `errors` name the spec's fields. */
  complain(errors, isAsked = true) {
    const formField = (field) => (field === "model" ? modelField(this.#draft.values) : field);
    const placed = errors.map((error) => ({ field: formField(error.field), detail: this.#worded(error) }));
    this.update({ errors: placed, complaints: this.complaints + Number(isAsked && errors.length > 0) });
  }

  /** An edit ends those fields' errors, a start that still waits, and a check of inputs that are no longer there. */
  noteEdit(...fields) {
    this.#start = null;
    if (this.check && !this.check.outcome && !this.#hasCheckOfInputs()) this.#dropCheck();
    this.update({ errors: this.errors.filter(({ field }) => field && !fields.includes(field)) });
  }

  /** Checks unasked, once the model and the data are there, and again whenever they change. */
  checkNewInputs() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#checkIfNew(), UNASKED_CHECK_DELAY_MS);
  }

  async checkNow() {
    try {
      if (await this.#prepare()) await this.#passesCheck(false);
    } catch (error) {
      this.complain(errorsOfRefusal(error));
    }
  }

  async start() {
    if (this.isStarting) return;
    const start = (this.#start = Symbol());
    try {
      const isFit = (await this.#prepare()) && start === this.#start && (await this.#passesCheck(true));
      if (isFit && start === this.#start) await this.#submit();
    } catch (error) {
      this.complain(errorsOfRefusal(error));
    }
    if (start === this.#start) this.#start = null;
    this.update({});
  }

  async startUnchecked() {
    if (!this.check.outcome) this.#dropCheck();
    try {
      if (await this.#prepare()) await this.#submit();
    } catch (error) {
      this.complain(errorsOfRefusal(error));
    }
  }

  close() {
    this.#isOpen = false;
    clearTimeout(this.#timer);
    this.#dropCheck();
  }

  /** The server's cause, in the form's words. */
  #worded({ field, detail }) {
    const typed = this.#submission()[field];
    const rule = typed !== undefined && numberRule(this.#schemas[field], typed);
    if (rule) return rule;
    const folded = otherFields(this.#schemas).map(([name]) => name);
    // Names such as `window` and `task` are also plain words.
    const named = folded.find((name) => name !== field && name.includes("_") && detail.includes(name));
    return named && !detail.includes("More settings") ? `${detail} ${named} is under More settings.` : detail;
  }

  #checkIfNew() {
    const { values, files } = this.#draft;
    const used = fileFieldsInUse(values).map((field) => files[field]).filter(Boolean);
    const isComplete =
      used.every((file) => file.id && !file.isGone) &&
      Object.keys(localErrors(this.#draft)).length === 0 &&
      (values.source !== "code" || files.weights); // They are most likely still to come.
    if (isComplete && !this.isStarting && !this.#hasCheckOfInputs()) this.#beginCheck();
  }

  #hasCheckOfInputs() {
    if (this.check?.hubToken !== this.#draft.hubToken) return false;
    return inputPart(this.check.submission) === inputPart(this.#submission());
  }

  /** Whether the draft is fit to be sent. */
  async #prepare() {
    const draft = this.#draft;
    this.complain([]);
    draft.retryUploads();
    const areFilesThere = await draft.settleFiles(fileFieldsInUse(draft.values));
    const errors = Object.entries(localErrors(draft)).map(([field, detail]) => ({ field, detail }));
    if (areFilesThere && errors.length === 0) return this.#isOpen;
    this.complain(errors, false);
    this.update({ complaints: this.complaints + 1 }); // A file's field shows its own error.
    return false;
  }

  async #passesCheck(mayReuse) {
    const outcome = this.check?.outcome;
    const isUsable = this.isCheckCurrent && (!outcome || (mayReuse && hasPassed(outcome)));
    if (!isUsable) this.#beginCheck();
    const check = this.check;
    check.isAsked = true;
    if (!check.outcome) this.complain(check.errors);
    await check.ended;
    return check === this.check && this.isCheckCurrent && hasPassed(check.outcome);
  }

  #beginCheck() {
    this.#dropCheck();
    const submission = this.#submission();
    const { hubToken } = this.#draft;
    const check = { submission, hubToken, controller: new AbortController(), began: Date.now(), errors: [] };
    const onProgress = (progress, errors) => this.#noteCheck(check, { progress, errors });
    const onOutcome = (outcome) => this.#noteCheck(check, { outcome, errors: outcome.errors });
    const headers = hubHeaders(submission.model, hubToken);
    check.ended = checkSubmission(submission, headers, check.controller.signal, onProgress).then(onOutcome);
    this.update({ check, errors: [] });
  }

  #noteCheck(check, changes) {
    if (check !== this.check) return;
    const hasNewErrors = JSON.stringify(changes.errors) !== JSON.stringify(check.errors);
    Object.assign(check, changes);
    const findings = check.outcome?.findings;
    if (findings) this.#known = { inputs: inputPart(check.submission), findings };
    if (!hasNewErrors) return this.update({});
    // The goal may have been edited while the check ran.
    const isAboutGoal = ({ field }) => field === "further" || GOAL_FIELDS.includes(field);
    this.complain(check.errors.filter((error) => this.isCheckCurrent || !isAboutGoal(error)), Boolean(check.isAsked));
  }

  #dropCheck() {
    this.check?.controller.abort();
    this.update({ check: null });
  }

  async #submit() {
    const job = await submitOnce(this.#submission(), this.#draft.hubToken);
    this.#draft.update({ jobId: job.id, hubToken: "" });
    if (this.#isOpen) location.hash = jobAddress(job.id);
  }
}
