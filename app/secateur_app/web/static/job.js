// The page of a job: live while it runs, and then its verdict and files.

import { UNFINISHED, catchUp, download, find, get, openTab, poll, post } from "./api.js";
import { drawCurves } from "./charts.js";
import { button, facts, failure, fill, h, heading, liveTable, section, withCode } from "./dom.js";
import { deleteButton, filesCard, renameButton } from "./files.js";
import { required } from "./gate.js";
import { reworded } from "./messages.js";
import { loadPlotly } from "./plotly.js";
import { progressPanel } from "./progress.js";
import { searchesPanel } from "./search.js";
import { loadVerdicts, verdictCard } from "./verdicts.js";
import { count, duration, kindOf, link, mention, nameOf, when } from "./words.js";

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
  const searches = searchesPanel(id);
  let drawn = {};

  show(nameOf(job), top, state, progress, searches.element, training, kept, section("Log", log),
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
    await catchUp(`${path}/checkpoints`, models);
    const listed = job.steps.some(({ type }) => type === "compress") ? await searches.update(job, models) : [];
    const others = models.filter((model) => !listed.includes(model.id));
    checkpoints.update(others.map((model) => [model.id, [link(model), count(model.params), count(model.macs)]]));
    kept.hidden = !others.length;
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
    ? [renameButton(job), button("Cancel", cancel, ".danger")]
    : [
        job.result && button("Open the report", () => openTab(`${path}/report`), ".primary"),
        job.result && button("Save the report", () => download(`${path}/report`, `${job.id}.html`)),
        job.result && button("Save a summary", () => download(`${path}/summary.md`, `${job.id}.md`)),
        renameButton(job),
        deleteButton(job, "Its log and report go with it. The models that it made stay."),
      ];
  const seconds = job.started_at && job.finished_at && (new Date(job.finished_at) - new Date(job.started_at)) / 1000;
  return [
    heading(nameOf(job), job.status, actions),
    facts({
      Model: mention(job.model, model),
      Dataset: mention(job.dataset, dataset),
      Created: when(job.created_at),
      Took: seconds ? duration(seconds) : null,
      Priority: job.priority || null,
      "Accepted with": !job.result && required(job),
    }),
  ];
}

async function conclusion(job) {
  const again = [h("a", { href: `#/?like=${job.id}` }, "Start another job"), " with the same model, data and goal."];
  if (job.error) return failure(job.error.detail, again);
  if (job.status === "cancelled") return h("section.card", "This job was cancelled, and made no result. ", again);
  if (!job.result) return null;
  const ids = [job.result.model !== job.model && job.result.model, job.result.dataset].filter(Boolean);
  const [made] = await Promise.all([Promise.all(ids.map(find)), loadVerdicts([job])]);
  const files = (asset, index) => (asset
    ? section(["Files of ", link(asset)], filesCard(asset))
    : section("Files", h("div.card.plain", `The ${kindOf(ids[index])} that this job made has been deleted, and its files with it.`)));
  return [verdictCard(job), sequels(job), made.map(files)];
}

/** The jobs that may follow from one that succeeded. */
function sequels({ id, result, model }) {
  const sequel = (label, way) => h("a.button", { href: `#/?${way}=${id}` }, label);
  return h("div.actions.sequels",
    result.steps.some((step) => step.log) && sequel("Go on searching", "continue"),
    result.plan?.length > 0 && result.model !== model && sequel("Apply the plan to another model", "plan"),
    sequel("Start another job like this", "like"),
  );
}

function append(log, lines) {
  const following = log.scrollTop + log.clientHeight > log.scrollHeight - 20;
  const clock = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });
  for (const line of lines) log.append(h(`li.${line.level}`, h("time", clock(line.time)), h("span", withCode(reworded(line.message)))));
  if (following) log.scrollTop = log.scrollHeight;
}
