// Finished jobs, side by side.

import { find } from "./api.js";
import { empty, h, heading, notes } from "./dom.js";
import { loadVerdicts, verdictOf } from "./verdicts.js";
import { link, mention, nameOf } from "./words.js";

export async function comparePage({ show, query }) {
  const found = await Promise.all((query.get("jobs") ?? "").split(",").filter(Boolean).map(find));
  await loadVerdicts(found);
  const jobs = found.filter((job) => job?.result);
  const leftOut = notes(absences(found));
  if (!jobs.length) return show("Compare", leftOut, h("section", empty("Tick some finished jobs to compare them.", "Go to the jobs", "#/jobs")));

  const cited = (kind) => Promise.all(jobs.map(async (job) => mention(job[kind], await find(job[kind]))));
  const labels = new Set(jobs.flatMap((job) => verdictOf(job).measures.map(({ label }) => label)));
  const timing = ({ speed }) => speed && `${speed.hardware}, ${speed.runtime}, batch ${speed.target.batch}, threads ${speed.target.threads}`;
  show("Compare",
    heading("Compare"),
    h("p.plain", "The best of each row is in bold. Figures compare only where the dataset and the hardware are the same."),
    leftOut,
    h("section.card.comparison", h("div.scroll", { tabIndex: 0 }, h("table",
      h("thead", h("tr", h("td"), jobs.map((job) => h("th", { scope: "col" }, link(job))))),
      h("tbody",
        row("Warnings", jobs.map((job) => verdictOf(job).warnings.join(" "))),
        row("Goal", jobs.map((job) => job.steps.map(({ type, ...options }) => h("div", type, h("small", settings(options).join(", ")))))),
        [...labels].map((label) => measureRow(label, jobs)),
        row("Model", await cited("model")),
        row("Dataset", await cited("dataset")),
        row("Scored on", jobs.map(({ result: { after } }) => after.images && `${after.images.toLocaleString()} of ${after.split}`)),
        row("Timed on", jobs.map((job) => timing(job.result))),
      ),
    ))),
  );
}

const row = (label, cells) => cells.some(Boolean) && h("tr", h("th", { scope: "row" }, label), cells.map((cell) => h("td", cell || "–")));

function measureRow(label, jobs) {
  const measures = jobs.map((job) => verdictOf(job).measures.find((measure) => measure.label === label));
  const known = measures.filter(Boolean);
  const best = new Set(known.map(({ text }) => text)).size > 1 && Math.max(...known.map(({ merit }) => merit));
  return row(label, measures.map((each) => each && [h(each.merit === best ? "strong.good" : "span", each.text), h("small", each.detail)]));
}

/** A step's options as "budget.macs 0.5" and so on. */
function settings(options, prefix = "") {
  return Object.entries(options).flatMap(([key, value]) => {
    if (value?.constructor === Object) return settings(value, `${prefix}${key}.`);
    return `${prefix}${key} ${Array.isArray(value) && value.length > 5 ? `(${value.length} values)` : value}`;
  });
}

function absences(found) {
  const deleted = found.filter((job) => !job).length;
  const unfinished = found.filter((job) => job && !job.result).map((job) => `“${nameOf(job)}” is left out, since it has no result (${job.status}).`);
  return deleted ? [`${deleted} of the jobs ${deleted > 1 ? "have" : "has"} been deleted.`, ...unfinished] : unfinished;
}
