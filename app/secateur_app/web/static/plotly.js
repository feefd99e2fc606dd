// Plotly is large, so it is fetched when the first chart needs it.

import { h } from "./dom.js";

let loading;

/** Gives null where that fails, and then tries again at the next call. */
export const loadPlotly = () => (loading ??= new Promise((onload, onerror) => {
  document.head.append(h("script", { src: "ui/plotly.min.js", onload, onerror }));
}).catch(() => (loading = null)));
