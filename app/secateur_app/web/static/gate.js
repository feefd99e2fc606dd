// A job's `require`: its limits, and how the result stands against each.

import { h, table } from "./dom.js";
import { bytes, points, rounded } from "./words.js";

const LIMITS = {
  max_drop: { label: "Loss", bound: "at most", spell: (drop, relative) => (relative ? `${rounded(100 * drop, 4)}%` : points(drop)), found: ({ after }) => after.drop },
  speedup: { label: "Speed-up", bound: "at least", spell: (times) => `${rounded(times, 4)}×`, found: ({ speed }) => speed?.speedup },
  size_mb: { label: "File", bound: "at most", spell: (size) => bytes(Math.round(1e6 * size)), found: ({ after }) => after.size_mb },
};

const limitsOf = (job) => Object.entries(LIMITS).filter(([key]) => job.require?.[key] != null);

export const required = (job) => limitsOf(job).map(([key, { label, bound, spell }]) => `${label.toLowerCase()} ${bound} ${spell(job.require[key])}`).join(", ");

/** Whether the result meets the job's `require`, where it has one. */
export function decision({ result: { accepted } }) {
  return accepted != null && h(`span.badge.decision.${accepted ? "succeeded" : "failed"}`, accepted ? "accepted" : "not accepted");
}

/** `relative` says that the metric's drop is the rise of an error. */
export function gateTable(job, relative) {
  const row = ([key, { label, bound, spell, found }]) => {
    const [value, missed] = [found(job.result), job.result.unmet.some((reason) => reason.startsWith(`${key}:`))];
    return [label, `${bound} ${spell(job.require[key], relative)}`, value == null ? "not measured" : spell(value, relative), missed ? h("strong.bad", "missed") : h("span.good", "met")];
  };
  return decision(job) && h("div.card.gate", decision(job), table(["Limit", "Required", "Result", "|n"], limitsOf(job).map(row)));
}
