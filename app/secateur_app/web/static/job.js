// The page of a job: live while it runs, and then its verdict and files.

import { UNFINISHED, catchUp, download, find, get, openTab, poll, post } from "./api.js";
import { drawCurves } from "./charts.js";
import { button, facts, failure, fill, h, heading, liveTable, section } from "./dom.js";
import { deleteButton, filesCard } from "./files.js";
import { reworded } from "./messages.js";
import { progressPanel } from "./progress.js";
import { loadVerdicts, verdictCard } from "./verdicts.js";
import { count, duration, link, mention, nameOf, when } from "./words.js";

let plotly;
const loadPlotly = () => (plotly ??= new Promise((onload, onerror) => {
  document.head.append(h("script", { src: "ui/plotly.min.js", onload, onerror }));
}).catch(() => (plotly = null)));

export async function jobPage({ show, signal, id }) {
  const path = `v1/jobs/${id}`;
  let job = await get(path);
  const inputs = await Promise.all([find(job.model), find(job.dataset)]);
  const [top, state, curves] = [h("div"), h("div"), h("div.curves")];
  const [progress, progressOf] = [h("section.card.progress"), progressPanel()];
  const checkpoints = liveTable(["Model", "Parameters|n", "MACs|n"]);
  const kept = h("section", { id: "checkpoints", hidden: true }, h("h2", "Other models from this job"), h("div.card", checkpoints.element));
  const log = h("ol.card.log", { role: "log", tabIndex: 0, ariaLabel: "Log" });
  const csv = button("Download as CSV", () => download(`${path}/metrics.csv`, `${id}.csv`));
  const training = h("section", { hidden: true }, h("header.heading", h("h2", "Training"), csv), curves);
  const [lines, points, models] = [[], [], []];
  let drawn = {};

  show(nameOf(job), top, state, progress, training, kept, section("Log", log),
    section("Request", h("div.card", h("code", id), h("pre", { tabIndex: 0 }, job.steps.map((step) => JSON.stringify(step)).join("\n")))),
  );
  await poll(signal, async () => {
    job = await get(path); // before its log, so that no last line is missed
    const going = UNFINISHED.includes(job.status);
    fill(Object.assign(progress, { hidden: !going }), going && progressOf(job));
    if (job.status !== drawn.status) {
      fill(state, await conclusion(job));
      fill(top, header(job, ...inputs));
    }
    if ((await catchUp(`${path}/checkpoints`, models)).length) {
      checkpoints.update(models.map((model) => [model.id, [link(model), count(model.params), count(model.macs)]]));
      kept.hidden = false;
    }
    if (job.attempt !== drawn.attempt) points.length = 0; // a new attempt replaces the last points
    drawn = job;
    append(log, await catchUp(`${path}/events`, lines));
    if ((await catchUp(`${path}/metrics`, points)).length && (await loadPlotly())) {
      training.hidden = false; // a chart takes its size when it is drawn
      training.hidden = !drawCurves(curves, points, job.steps.map((step) => step.type));
    }
    return going;
  });
}

function header(job, model, dataset) {
  const path = `v1/jobs/${job.id}`;
  const cancel = () => confirm(`Cancel “${nameOf(job)}”? It cannot be resumed. Checkpoints that it has saved stay.`) && post(`${path}/cancel`);
  const actions = UNFINISHED.includes(job.status)
    ? button("Cancel", cancel, ".danger")
    : [
        job.result && button("Open the report", () => openTab(`${path}/report`), ".primary"),
        job.result && button("Save the report", () => download(`${path}/report`, "report.html")),
        job.result && button("Save a summary", () => download(`${path}/summary.md`, "summary.md")),
        deleteButton(job, "Its log and report go with it. The models that it made stay."),
      ];
  const seconds = job.started_at && job.finished_at && (new Date(job.finished_at) - new Date(job.started_at)) / 1000;
  return [
    heading(nameOf(job), job.status, actions),
    facts({ Model: mention(job.model, model), Dataset: mention(job.dataset, dataset), Created: when(job.created_at), Took: seconds && duration(seconds) }),
  ];
}

async function conclusion(job) {
  const again = [h("a", { href: `#/?like=${job.id}` }, "Start another job"), " with the same model, data and goal."];
  if (job.error) return failure(job.error.detail, again);
  if (job.status === "cancelled") return h("section.card", "This job was cancelled, and made no result. ", again);
  if (!job.result) return null;
  const ids = [job.result.model !== job.model && job.result.model, job.result.dataset];
  const [made] = await Promise.all([Promise.all(ids.map(find)), loadVerdicts([job])]);
  return [verdictCard(job), h("p.plain", again), made.map((asset) => asset && section(["Files of ", link(asset)], filesCard(asset)))];
}

function append(log, lines) {
  const following = log.scrollTop + log.clientHeight > log.scrollHeight - 20;
  const clock = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });
  for (const line of lines) log.append(h(`li.${line.level}`, h("time", clock(line.time)), h("span", reworded(line.message))));
  if (following) log.scrollTop = log.scrollHeight;
}
