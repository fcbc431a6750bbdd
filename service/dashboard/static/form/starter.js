// Takes a draft through its uploads and its check to a job, and knows what is wrong with it.

import { jobAddress } from "../router.js";
import { hubHeaders, submitOnce } from "../submitting.js";
import { Store } from "../view.js";
import { checkedPart, checkSubmission, errorsOfRefusal, hasPassed, inputPart } from "./check.js";
import { fileFieldsInUse, localErrors, modelField, submissionOf } from "./values.js";

export class Starter extends Store {
  errors = []; // each with its `detail`, and the form's `field` if it is about one
  complaints = 0; // how often the user asked for something and got errors
  check = null; // the latest: its `submission`, and its `progress` or its `outcome`
  isStarting = false;
  #draft;
  #submission;
  #isOpen = true;

  constructor(draft, schemas, usage) {
    super();
    this.#draft = draft;
    this.#submission = () => submissionOf(draft, schemas, usage);
  }

  /** Whether the latest check is for the present values. */
  get isCheckCurrent() {
    const { check } = this;
    return check?.hubToken === this.#draft.hubToken && checkedPart(check.submission) === checkedPart(this.#submission());
  }

  /** What a check found out about the present model and data, though the goal may have changed since. */
  get findings() {
    return this.#hasCheckOfInputs() ? this.check.outcome?.findings : null;
  }

  /** `errors` name the spec's fields. */
  complain(errors, isAsked = true) {
    const formField = (field) => (field === "model" ? modelField(this.#draft.values) : field);
    const placed = errors.map(({ field, detail }) => ({ field: formField(field), detail }));
    this.update({ errors: placed, complaints: this.complaints + Number(isAsked && errors.length > 0) });
  }

  /** An edit ends those fields' errors, and a check of values that are no longer there. */
  noteEdit(...fields) {
    if (this.check && !this.check.outcome && !this.isCheckCurrent) this.#dropCheck();
    this.update({ errors: this.errors.filter(({ field }) => field && !fields.includes(field)) });
  }

  /** Checks unasked, once the model and the data are there, and again whenever they change. */
  checkNewInputs() {
    const { values, files } = this.#draft;
    const used = fileFieldsInUse(values).map((field) => files[field]).filter(Boolean);
    const isComplete =
      used.every((file) => file.id && !file.isGone) &&
      Object.keys(localErrors(this.#draft)).length === 0 &&
      (values.source !== "code" || files.weights); // They are most likely still to come.
    if (isComplete && !this.isStarting && !this.#hasCheckOfInputs()) this.#beginCheck();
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
    this.update({ isStarting: true });
    try {
      if ((await this.#prepare()) && (await this.#passesCheck(true))) await this.#submit();
    } catch (error) {
      this.complain(errorsOfRefusal(error));
    }
    this.update({ isStarting: false });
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
    this.#dropCheck();
  }

  #hasCheckOfInputs() {
    return this.check !== null && inputPart(this.check.submission) === inputPart(this.#submission());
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
    if (check.progress) this.complain(check.errors);
    await check.ended;
    return check === this.check && this.isCheckCurrent && hasPassed(check.outcome);
  }

  #beginCheck() {
    this.#dropCheck();
    const submission = this.#submission();
    const { hubToken } = this.#draft;
    const check = { submission, hubToken, controller: new AbortController(), began: Date.now(), errors: [] };
    const note = (changes, errors) => {
      if (check !== this.check) return;
      const isNews = errors.length !== check.errors.length;
      Object.assign(check, changes, { errors });
      this.complain(errors, Boolean(check.isAsked) && isNews);
    };
    const onProgress = (progress, errors) => note({ progress }, errors);
    const headers = hubHeaders(submission.model, hubToken);
    check.ended = checkSubmission(submission, headers, check.controller.signal, onProgress).then((outcome) =>
      note({ outcome, progress: null }, outcome.errors),
    );
    this.update({ check, errors: [] });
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
