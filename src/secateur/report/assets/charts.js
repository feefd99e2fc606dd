// The charts of the report and of the service's pages. They need the global `Plotly`.

const CURVES = [
  { title: "Loss", series: { loss: "training", holdout_loss: "holdout" } },
  { title: "Holdout", scores: true, series: { holdout_score: "score", holdout_agreement: "agreement" } },
  { title: "Learning rate", series: { lr: "rate" } },
];

export const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// Plotly reads tags and entities in every label.
export const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** Draws what `describe` gives, and again when the colour scheme changes. */
export function draw(element, describe) {
  element.redraw = () => {
    const { traces, x, y, ...more } = describe();
    const axis = { automargin: true, fixedrange: true, zeroline: false, gridcolor: color("line") };
    const layout = {
      font: { family: getComputedStyle(document.body).fontFamily, color: color("muted"), size: 12 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      margin: { l: 8, r: 8, t: 30, b: 8 },
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
      hoverlabel: { bgcolor: color("card"), bordercolor: color("line"), font: { color: color("text") } },
      xaxis: { ...axis, showgrid: false, ...x },
      yaxis: { ...axis, ticklabelstandoff: 6, ...y },
      ...more,
    };
    Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true });
  };
  element.redraw();
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const chart of document.querySelectorAll(".chart")) chart.redraw?.();
});

/** Plotly pads a flat line by a whole unit, which would take a perfect score's axis to 200%. */
function scoreAxis(scores, share = false) {
  const bounded = scores.every((score) => score >= 0 && score <= 1);
  return {
    tickformat: share ? ".3~%" : ".4~r",
    autorangeoptions: bounded ? { clipmin: -0.02, clipmax: 1.02 } : {},
  };
}

export function drawWidths(element, rows) {
  const x = rows.map((row) => literal(row.before.name));
  const bars = (side, shade) => ({
    type: "bar", name: side, x, y: rows.map((row) => row[side].width), marker: { color: color(shade) },
  });
  draw(element, () => ({
    traces: [bars("before", "before"), bars("after", "accent")],
    x: { type: "category", showticklabels: element.clientWidth > 16 * rows.length, tickfont: { size: 11 } },
    barmode: "overlay",
    bargap: rows.length > 8 ? 0.25 : 0.55,
    hovermode: "x unified",
  }));
}

/** `share` says whether the score is written as a percentage. */
export function drawFrontier(element, search, share) {
  const dots = (name, candidates, marker, more = {}) => ({
    name, marker, mode: "markers",
    x: candidates.map((c) => c.latency_ms),
    y: candidates.map((c) => c.score),
    text: candidates.map((c) => c.recipe.join(", ") || "the input model"),
    hovertemplate: `%{text}<br>%{x:.3r} ms, %{y:${share ? ".1%" : ".4~r"}}<extra></extra>`,
    ...more,
  });
  const { tried, frontier, chosen } = search;
  draw(element, () => ({
    traces: [
      dots("tried", tried, { color: color("before"), size: 8 }),
      dots("frontier", frontier, { color: color("accent"), size: 8 }, {
        mode: "lines+markers",
        line: { width: 2 },
        error_y: {
          array: frontier.map((c) => c.drop - c.interval[0]),
          arrayminus: frontier.map((c) => c.interval[1] - c.drop),
          color: color("edge"), thickness: 1, width: 3,
        },
      }),
      dots("chosen", [chosen], { color: color("second"), size: 17, symbol: "circle-open", line: { width: 2 } }),
    ],
    x: { title: { text: "Latency (ms)" }, rangemode: "tozero" },
    y: scoreAxis(tried.map((c) => c.score), share),
  }));
}

/** Keeps a card in `element` for each curve that `points` have, and says whether there is one. */
export function drawCurves(element, points, steps) {
  element.charts ??= new Map();
  for (const [step, type] of steps.entries()) {
    const own = points.filter((point) => point.step === step);
    for (const { title, scores, series } of CURVES) {
      const lines = Object.entries(series)
        .map(([key, name]) => ({ key, name, seen: own.filter((point) => point.values[key] != null) }))
        // Only under `train` is the holdout's loss of the same kind as the training loss.
        .filter(({ key, seen }) => seen.length && (key !== "holdout_loss" || type === "train"))
        // A rate that never changes says nothing.
        .filter(({ key, seen }) => key !== "lr" || seen.some(({ values }) => values.lr !== seen[0].values.lr));
      if (!lines.length) continue;
      const heading = steps.length > 1 ? `${title}, step ${step + 1} (${type})` : title;
      draw(element.charts.get(heading) ?? addCard(element, heading), () => ({
        traces: lines.map(({ key, name, seen }, index) => ({
          name,
          x: seen.map((point) => point.iteration),
          y: seen.map((point) => point.values[key]),
          mode: seen.length > 15 ? "lines" : "lines+markers",
          line: { color: color(index ? "second" : "accent"), width: 2 },
        })),
        x: { title: { text: "Iteration" }, range: [0, 1.04 * own.at(-1).iteration] },
        y: scores ? scoreAxis(lines.flatMap(({ key, seen }) => seen.map((point) => point.values[key]))) : { exponentformat: "e", hoverformat: ".3r" },
        hovermode: "x unified",
      }));
    }
  }
  return element.charts.size > 0;
}

function addCard(element, heading) {
  const [card, title, chart] = ["div", "h3", "div"].map((tag) => document.createElement(tag));
  card.className = "card";
  title.textContent = heading;
  Object.assign(chart, { className: "chart", role: "img", ariaLabel: heading });
  card.append(title, chart);
  element.append(card);
  element.charts.set(heading, chart);
  // A new card narrows its neighbours.
  new ResizeObserver(() => chart.offsetParent && chart.data && Plotly.Plots.resize(chart)).observe(chart);
  return chart;
}
