// Finished jobs, side by side.

import { find } from "./api.js";
import { empty, h, heading } from "./dom.js";
import { count, duration, link, mention, percent, points, score, times } from "./words.js";

// Each measure, how it is written, and which way is better.
const MEASURES = [
  ["Speed-up", ({ speed }) => speed?.speedup, times, Math.max],
  ["Latency", ({ after }) => after.latency_ms, (ms) => `${Number(ms.toPrecision(3))} ms`, Math.min],
  ["Score", ({ after }) => score(after), percent, Math.max],
  ["Points gained", ({ before, after }) => (score(after) == null ? null : score(after) - score(before)), points, Math.max],
  ["Parameters", ({ after }) => after.params, count, Math.min],
  ["MACs", ({ after }) => after.macs, count, Math.min],
  ["Time in steps", ({ steps }) => steps.reduce((sum, step) => sum + step.seconds, 0), duration, Math.min],
];

export async function comparePage({ show, query }) {
  const found = await Promise.all((query.get("jobs") ?? "").split(",").map(find));
  const jobs = found.filter((job) => job?.result);
  if (!jobs.length) return show("Compare", empty("Tick some finished jobs to compare them.", "Go to the jobs", "#/jobs"));
  const row = (label, cells) => h("tr", h("th", { scope: "row" }, label), cells.map((cell) => h("td", cell || "–")));
  const cited = (kind) => Promise.all(jobs.map(async (job) => mention(job[kind], await find(job[kind]))));
  const measures = MEASURES.map(([label, measure, write, better]) => {
    const values = jobs.map((job) => measure(job.result));
    const known = values.filter((value) => value != null);
    const best = new Set(known).size > 1 ? better(...known) : NaN;
    return known.length > 0 && row(label, values.map((value) => value != null && h(value === best ? "strong.good" : "span", write(value))));
  });
  const timing = ({ speed }) => speed && `${speed.hardware}, batch ${speed.target.batch}, threads ${speed.target.threads}`;
  show("Compare",
    heading("Compare"),
    h("p.plain", "The best of each row is in bold. Figures compare only where the dataset and the hardware are the same."),
    h("section.card.comparison", h("div.scroll", { tabIndex: 0 }, h("table",
      h("thead", h("tr", h("td"), jobs.map((job) => h("th", { scope: "col" }, link(job))))),
      h("tbody",
        measures,
        row("Steps", jobs.map((job) => job.steps.map((step) => step.type).join(", "))),
        row("Model", await cited("model")),
        row("Dataset", await cited("dataset")),
        row("Scored on", jobs.map(({ result: { after } }) => after.images && `${after.images.toLocaleString()} of ${after.split}`)),
        row("Timed on", jobs.map((job) => timing(job.result))),
      ),
    ))),
  );
}
