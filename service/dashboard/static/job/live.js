// A job's events as they come: folded into chart data, and kept as a log.

import { get, jobPath } from "../api.js";

const MOST_GENERATIONS = 1500;
const MOST_LINES = 300;

export class Live {
  charts = { plan: null, history: [], rates: null, rule: null, points: [], classes: [] };
  log = [];
  warnings = new Set();
  lastId = 0;

  async catchUp(jobId) {
    let page;
    do {
      page = await get(`${jobPath(jobId)}/events`, { after: this.lastId });
      for (const event of page.data) {
        if (event.id > this.lastId) this.#add(event); // Two calls may overlap.
      }
    } while (page.has_more);
  }

  #add(event) {
    const { kind, data } = event;
    this.lastId = event.id;
    this.charts.plan = data.plan ?? this.charts.plan;
    if (kind === "generation") this.#addGeneration(event);
    if (kind === "warning") this.warnings.add(event.message);
    for (const [split, loss] of Object.entries(data.lost ?? {})) {
      if (loss === null) continue;
      const misses = split === "holdout" && !data.within_budget;
      this.charts.points.push({ kind: kind === "estimate" ? kind : split, cost: data.cost, loss, misses });
    }
    // Of a run of generations or of training steps, the log keeps the last.
    if (["generation", "training"].includes(kind) && this.log.at(-1)?.kind === kind) this.log.pop();
    this.log = [...this.log.slice(1 - MOST_LINES), event];
  }

  #addGeneration({ generation, data }) {
    const round = data.round ?? 1;
    const history = this.charts.history;
    const isLater = (row) => row.round > round || (row.round === round && row.generation >= generation);
    while (history.length && isLater(history.at(-1))) history.pop(); // A resumed job repeats some.
    history.push({ round, generation, member_fitness: data.member_fitness });
    if (history.length > MOST_GENERATIONS) this.charts.history = history.filter((_, index) => index % 2 === 0);
    this.charts.rates = data.best_rates;
  }
}
