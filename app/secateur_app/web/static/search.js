// A search's trials as a chart and a table, which grow while it runs.

import { get } from "./api.js";
import { color, draw, literal } from "./charts.js";
import { fill, h, liveTable } from "./dom.js";
import { loadPlotly } from "./plotly.js";
import { plural } from "./words.js";

/** `update` is given the job and its stored models, and gives the ids of those that a search lists. */
export function searchesPanel(id) {
  const [element, panels] = [h("div"), new Map()];

  async function update(job, models) {
    const searches = await get(`ui/searches/${id}`);
    for (const search of searches) {
      if (!panels.has(search.step)) {
        panels.set(search.step, searchPanel(job, search.step));
        element.append(panels.get(search.step).element);
      }
      await panels.get(search.step).update(search, job, models);
    }
    return searches.flatMap(({ rows }) => rows.map(({ model }) => model));
  }

  return { element, update };
}

function searchPanel({ id, steps }, step) {
  const chart = h("div.chart", { role: "img", ariaLabel: "Drop against gain, for each trial" });
  const table = liveTable(["Trial", "What was done", "Speed-up|n", "Drop|n", "Left|n wide", "Took|n wide", "|n"]);
  const lead = h("p.lead");
  const element = h("section.search", h("h2", steps.length > 1 ? `Trials of step ${step + 1}` : "Trials"), lead, h("div.card", chart, table.element));
  const shown = new Map(); // a row that is left alone keeps its plan open
  let charted;

  async function update(search, job, models) {
    fill(lead, `Drops are of ${search.metric}, on the search’s ${search.samples}`, job.result ? "; the verdict may be on others. " : ". ",
      job.status === "running" && job.progress?.step === step && steps[step].workers > 1 && helping(await get(`ui/helpers/${id}`)));
    table.update(search.rows.map((row) => {
      if (shown.get(row.number) === JSON.stringify(row)) return [row.number, null];
      shown.set(row.number, JSON.stringify(row));
      return [row.number, cells(row, `#/?plan=${id}&step=${step}&trial=${row.number}`, models)];
    }));
    for (const row of search.rows) table.byKey.get(row.number).classList.toggle("choice", row.chosen);
    const state = JSON.stringify(search.rows);
    if (state === charted || !(await loadPlotly())) return;
    drawTrials(chart, search);
    charted = state;
  }

  return { element, update };
}

function helping({ queued, running, building }) {
  const help = running ? `Other workers that help: ${running}, with ${plural(building, "trial")} in hand.` : "No other worker helps at present.";
  return queued ? `${help} It has asked for ${plural(queued, "more slot")}.` : help;
}

function cells({ number, recipe, left, changes, plan, words, remark, warning, chosen, model }, applying, models) {
  const kept = models.some((each) => each.id === model);
  const details = plan.length > 0 && h("details",
    h("summary", recipe),
    changes.map((change) => h("small", change)),
    h("pre", { tabIndex: 0 }, `[\n${plan.map((step) => `  ${JSON.stringify(step)}`).join(",\n")}\n]`),
    h("a.button", { href: applying }, "Apply this plan to another model"),
  );
  return [
    number,
    [details || recipe, chosen && h("span.badge.succeeded", "chosen"), warning && h("span.badge.warned", warning)],
    words.speedup,
    words.drop ? [words.drop, h("small", words.interval)] : h("span.plain", remark),
    left.map((share, index) => h(index ? "small" : "span", share)),
    words.seconds,
    kept ? h("a", { href: `#/models/${model}`, ariaLabel: `Files of trial ${number}` }, "Files") : model && h("span.plain", "deleted"),
  ];
}

function drawTrials(element, { rows, max_drop, in_percent, unit }) {
  const scale = in_percent ? 100 : 1;
  const scored = rows.filter(({ drop }) => drop !== null);
  const bySize = rows.every(({ size }) => size);
  const gain = ({ size, speedup }) => (bySize ? 1 / size : speedup);
  const beats = (a, b) => gain(a) >= gain(b) && a.drop <= b.drop && (gain(a) > gain(b) || a.drop < b.drop);
  const unbeaten = scored.filter((row) => !scored.some((other) => beats(other, row))).sort((a, b) => gain(a) - gain(b));
  const dots = (name, trials, marker, more) => ({
    name, marker, mode: "markers",
    x: trials.map(gain),
    y: trials.map(({ drop }) => scale * drop),
    text: trials.map(({ number, recipe, words }) => literal(`${number}: ${recipe}, ${words.speedup} as fast, drop ${words.drop}`)),
    hovertemplate: "%{text}<extra></extra>",
    ...more,
  });
  const limit = () => ({
    type: "line", name: "limit", showlegend: true, xref: "paper", x0: 0, x1: 1, y0: scale * max_drop, y1: scale * max_drop,
    line: { color: color("bad"), width: 1, dash: "dash" },
  });
  draw(element, () => ({
    traces: [
      dots("tried", scored, { color: color("before"), size: 9 }),
      dots("unbeaten", unbeaten, { color: color("accent"), size: 9 }, { mode: "lines+markers", line: { width: 2 } }),
      dots("chosen", scored.filter(({ chosen }) => chosen), { color: color("second"), size: 18, symbol: "circle-open", line: { width: 2 } }),
    ],
    shapes: max_drop === null ? [] : [limit()],
    x: { title: { text: bySize ? "Times smaller" : "Speed-up" }, ticksuffix: "×" },
    y: { title: { text: unit ? `Drop (${unit})` : "Drop" } },
  }));
}
