// What became of jobs. The service words each verdict, so a page knows nothing of tasks or metrics.

import { getForIds } from "./api.js";
import { h, notes, withCode } from "./dom.js";
import { decision, gateTable } from "./gate.js";
import { progressWords, waitingWords } from "./progress.js";

const verdicts = new Map(); // a result never changes

/** Fetches the verdict of each job that has a result, for `verdictOf`. */
export async function loadVerdicts(jobs) {
  const ids = jobs.filter((job) => job?.result && !verdicts.has(job.id)).map((job) => job.id);
  for (const entry of (await getForIds("ui/verdicts", ids)).flatMap(Object.entries)) verdicts.set(...entry);
}

export const verdictOf = (job) => verdicts.get(job.id);

/** A job in one line. */
export function gist(job) {
  if (job.status === "running" && job.progress) return progressWords(job).reverse().join(", ");
  if (job.status === "queued") return withCode(waitingWords(job).join("; "));
  const verdict = verdictOf(job);
  if (!verdict) return job.error?.code.replaceAll("_", " ");
  const { warnings } = verdict;
  return [decision(job), warnings.length > 0 && h("span.badge.warned", { title: warnings.join(" ").replaceAll("`", "") }, "warning"), verdict.headline];
}

export function verdictCard(job) {
  const { warnings, headline, figures, basis, remarks, relative } = verdictOf(job);
  return h("section.verdict",
    gateTable(job, relative),
    warnings.length > 0 && h("div.warnings", notes(warnings)),
    h("h2", headline),
    h("dl.figures", figures.map(({ label, value, detail, tone }) => h("div", h("dt", label), h("dd.value", value), h(`dd.${tone}`, detail)))),
    h("p.basis", withCode([...basis, ...remarks].join(" "))),
    job.result.steps.map(delivered),
    job.result.steps.map(savings),
    notes(job.result.notes.filter((note) => !warnings.includes(note))),
  );
}

/** Which weights a step that trained went on with. */
function delivered({ type, epochs, iterations, chosen_by, kept }, index) {
  if (!iterations || epochs === undefined) return null;
  const iteration = chosen_by && kept ? kept.iteration : iterations;
  const epoch = (at) => Number(((epochs * at) / iterations).toPrecision(3));
  const why = iteration < iterations ? `, which had the holdout’s best ${chosen_by}` : "";
  return h("p.basis.delivered", `Step ${index + 1} (${type}) delivered the weights of epoch ${epoch(iteration)} of ${epoch(iterations)} (iteration ${iteration} of ${iterations})${why}.`);
}

/** What each kind of cut gave, in a step that searched. */
function savings({ savings = {}, savings_unit }) {
  const shares = Object.entries(savings).map(([kind, share]) => `${kind} ${Math.round(100 * share)}%`);
  return shares.length > 0 && h("p.basis.savings", `Of the saving in ${savings_unit}: ${shares.join(", ")}.`);
}
