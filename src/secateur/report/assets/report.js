
// Follows charts.js in the report's one script.

async function unpack(element) {
  const bytes = Uint8Array.from(atob(element.textContent), (letter) => letter.charCodeAt(0));
  const code = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).blob();
  const script = document.createElement("script");
  script.src = URL.createObjectURL(new Blob([code], { type: "text/javascript;charset=utf-8" }));
  await new Promise((onload) => document.head.append(Object.assign(script, { onload })));
}

await unpack(document.getElementById("plotly"));
const { widths, search, points, steps, share } = JSON.parse(document.getElementById("charts").textContent);
if (widths.length) drawWidths(document.querySelector("#widths .chart"), widths);
if (search) drawFrontier(document.querySelector("#frontier .chart"), search, share);
const training = document.getElementById("training");
training.hidden = false; // a chart takes its size when it is drawn
training.hidden = !drawCurves(training.querySelector(".curves"), points, steps);
