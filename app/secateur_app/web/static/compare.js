// Finished jobs, side by side.

import { find } from "./api.js";
import { empty, h, heading, notes, prose } from "./dom.js";
import { decision, required } from "./gate.js";
import { stepWords } from "./goals.js";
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
    h("p.plain", "The best of a row is in bold, where its figures were measured alike."),
    leftOut,
    h("section.card.comparison", h("div.scroll", { tabIndex: 0 }, h("table",
      h("thead", h("tr", h("td"), jobs.map((job) => h("th", { scope: "col" }, link(job))))),
      h("tbody",
        row("Limits", jobs.map((job) => decision(job) && [decision(job), h("small", required(job))])),
        row("Warnings", jobs.map(verdictOf).map(({ warnings }) => warnings.length > 0 && warnings.map((each) => h("div", prose(each))))),
        row("Goal", jobs.map((job) => job.steps.map((step) => h("div", step.type, h("small", stepWords(step).join(", ")))))),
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
  const varies = (read) => new Set(known.map(read)).size > 1;
  const unlike = Object.keys(known[0].conditions).filter((key) => varies(({ conditions }) => conditions[key]));
  const best = !unlike.length && varies(({ text }) => text) && Math.max(...known.map(({ merit }) => merit));
  const caveat = unlike.length > 0 && h("small.unlike", `Not comparable: different ${new Intl.ListFormat("en-GB").format(unlike)}`);
  return row([label, caveat], measures.map((each) => each && [h(each.merit === best ? "strong.good" : "span", each.text), h("small", each.detail)]));
}

function absences(found) {
  const deleted = found.filter((job) => !job).length;
  const unfinished = found.filter((job) => job && !job.result).map((job) => `“${nameOf(job)}” is left out, since it has no result (${job.status}).`);
  return deleted ? [`${deleted} of the jobs ${deleted > 1 ? "have" : "has"} been deleted.`, ...unfinished] : unfinished;
}
