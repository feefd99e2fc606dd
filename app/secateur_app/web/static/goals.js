// The goals that can be picked in words: the steps of each, and the goal that a job's steps came from.

const rounded = (value) => Number(value.toPrecision(6));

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
    aim: (points) => ({ max_drop: rounded(points / 100) }),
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

/** A search needs data. With none, a budget is met by pruning alone. */
export function stepsOf(aim, search, hasData) {
  return hasData || !aim.budget ? [{ type: "compress", ...aim, minutes: MINUTES, ...search }] : [{ type: "prune", ...aim }];
}

const sorted = (value) => (value?.constructor === Object ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => a.localeCompare(b))) : value);
const same = (a, b) => JSON.stringify(a, (_, value) => sorted(value)) === JSON.stringify(b, (_, value) => sorted(value));

/** The values of the form's controls that would submit this job again. */
export function draftOf(job, schemaOf) {
  const values = (owner, options) => Object.fromEntries(Object.entries(options)
    .filter(([key, value]) => value != null && value !== schemaOf(`${owner}.${key}`)?.default)
    .map(([key, value]) => [`${owner}.${key}`, Array.isArray(value) ? value : String(value)]));
  const { name, metric, seed, device, devices, priority } = job;
  return {
    model: job.model,
    dataset: job.dataset,
    "model.without": job.model ? [] : ["yes"],
    "dataset.without": job.dataset ? [] : ["yes"],
    ...values("JobRequest", { name, metric, seed, device, devices, priority }),
    ...values("Target", job.target),
    ...values("Requirements", job.require ?? {}),
    ...goalOf(job),
  };
}

function goalOf({ steps, dataset }) {
  const [{ minutes, cuts, crop, precision }] = steps;
  for (const [key, { aim, given }] of Object.entries(GOALS)) {
    const value = Number(Number(given(steps[0])).toPrecision(5));
    if (same(steps, stepsOf(aim(value), { minutes, cuts, crop }, dataset))) {
      return { goal: key, [`goal.${key}`]: String(value), "Compress.minutes": minutes && String(minutes), "Compress.cuts": cuts, "Compress.crop": crop ? "yes" : "" };
    }
  }
  if (same(steps, [{ type: "quantize", precision }])) return { goal: "quantize", "Quantize.precision": precision };
  return { goal: "own", "goal.own": `[\n${steps.map((step) => `  ${JSON.stringify(step)}`).join(",\n")}\n]` };
}
