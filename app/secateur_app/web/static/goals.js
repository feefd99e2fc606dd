// The goals that can be picked in words: the steps of each, and the goal that a job's steps came from.

import { points, rounded, spelt } from "./words.js";

/** `needs` is a path in the service's schema. `aim` makes a part of a step from the number, and `given` reads it back. */
export const GOALS = {
  faster: {
    title: "Faster", words: ["Make it", "times as fast"], needs: "Budget.latency",
    input: { ariaLabel: "Times as fast", value: 2, min: 1.01 },
    aim: (times) => ({ budget: { latency: rounded(1 / times) } }),
    given: (step) => 1 / step.budget?.latency,
  },
  fastest: {
    title: "As fast as can be", words: ["Lose at most", "points of accuracy"], needs: "Compress.max_drop",
    input: { ariaLabel: "Points of accuracy", value: 1, min: 0, max: 99 },
    aim: (lost) => ({ max_drop: rounded(lost / 100) }),
    given: (step) => 100 * step.max_drop,
  },
  smaller: {
    title: "Smaller", words: ["Keep", "% of the parameters"], needs: "Budget.params",
    input: { ariaLabel: "Percent of the parameters", value: 50, min: 0.1, max: 100 },
    aim: (percent) => ({ budget: { params: rounded(percent / 100) } }),
    given: (step) => 100 * step.budget?.params,
  },
  file: {
    title: "A small file", words: ["Fit it into", "MB"], needs: "Budget.size_mb",
    input: { ariaLabel: "Megabytes", value: 10, min: 0.001 },
    aim: (size_mb) => ({ budget: { size_mb } }),
    given: (step) => step.budget?.size_mb,
  },
};

export const MINUTES = 5;

/** The options of a search that have fields. */
export const SEARCH_OPTIONS = {
  minutes: ["Minutes to search", MINUTES],
  workers: ["Workers to search on", undefined, "At most; they join as they come free."],
  cuts: ["What may be cut", "", "With none ticked, all that suit the model."],
  crop: ["May crop images"],
  int8: ["May quantise"],
};

const shareOf = (noun) => (share) => `${rounded(100 * share, 3)}% of the ${noun}`;
const AIMS = {
  max_drop: (drop) => `lose at most ${points(drop)}`,
  "budget.latency": (share) => `${rounded(1 / share, 3)} times as fast`,
  "budget.macs": shareOf("MACs"),
  "budget.params": shareOf("parameters"),
  "budget.energy": shareOf("energy"),
  "budget.size": shareOf("file’s size"),
  "budget.size_mb": (size) => `fit into ${size} MB`,
  "budget.latency_ms": (time) => `at most ${time} ms`,
  minutes: (time) => `in ${time} min`,
  continue_from: () => "going on with an earlier search",
};

/** A step's options, in the form's own words and units. */
export function stepWords({ type, ...options }, prefix = "") {
  return Object.entries(options).filter(([, value]) => value !== null).flatMap(([key, value]) => {
    if (value.constructor !== Object) return AIMS[prefix + key]?.(value) ?? `${prefix}${key} ${spelt(value)}`;
    return Object.keys(value).length > 5 ? `${prefix}${key} (${Object.keys(value).length} values)` : stepWords(value, `${prefix}${key}.`);
  });
}

/** A search needs data. With none, a budget is met by pruning alone. */
export function stepsOf(aim, search, hasData) {
  return hasData || !aim.budget ? [{ type: "compress", ...aim, minutes: MINUTES, ...search }] : [{ type: "prune", ...aim }];
}

const sorted = (value) => (value?.constructor === Object ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => a.localeCompare(b))) : value);
const same = (a, b) => JSON.stringify(a, (_, value) => sorted(value)) === JSON.stringify(b, (_, value) => sorted(value));

const valuesOf = (schemaOf, owner, options) => Object.fromEntries(Object.entries(options)
  .filter(([key, value]) => value != null && value !== schemaOf(`${owner}.${key}`)?.default)
  .map(([key, value]) => [`${owner}.${key}`, Array.isArray(value) ? value : spelt(value)]));

/** The values of the form's controls that would submit this job again. */
export function draftOf(job, schemaOf) {
  const values = (owner, options) => valuesOf(schemaOf, owner, options);
  const { name, metric, seed, device, devices, priority, webhook, require } = job;
  return {
    model: job.model,
    dataset: job.dataset,
    "model.without": job.model === null ? ["yes"] : [],
    "dataset.without": job.dataset ? [] : ["yes"],
    ...values("JobRequest", { name, metric, seed, device, devices, priority, webhook }),
    ...values("Target", job.target),
    ...values("Requirements", { ...require, max_drop: require?.max_drop && rounded(100 * require.max_drop) }),
    ...goalOf(job, schemaOf),
  };
}

/** The job that goes on with this one's last search. */
export function continuing(job) {
  const last = job.steps.findLastIndex(({ type }) => type === "compress");
  return { ...job, steps: job.steps.with(last, { ...job.steps[last], continue_from: job.id }) };
}

/** The job that makes a plan's shapes from a model that is yet to be chosen. */
export const applying = (job, plan) => ({ ...job, name: null, model: undefined, steps: plan });

function goalOf({ steps, dataset }, schemaOf) {
  const [{ precision, continue_from }] = steps;
  const search = Object.fromEntries(Object.keys(SEARCH_OPTIONS).map((key) => [key, steps[0][key]]));
  for (const [key, { aim, given }] of Object.entries(GOALS)) {
    const value = rounded(Number(given(steps[0])), 5);
    if (same(steps, stepsOf(aim(value), { ...search, continue_from }, dataset ?? steps[0].type === "compress"))) {
      const minutes = String(search.minutes ?? schemaOf("Compress.minutes").default); // the form's default is another
      return { goal: key, [`goal.${key}`]: String(value), continue_from, ...valuesOf(schemaOf, "Compress", search), "Compress.minutes": minutes };
    }
  }
  if (same(steps, [{ type: "quantize", precision }])) return { goal: "quantize", "Quantize.precision": precision };
  return { goal: "own", "goal.own": `[\n${steps.map((step) => `  ${JSON.stringify(step)}`).join(",\n")}\n]` };
}
