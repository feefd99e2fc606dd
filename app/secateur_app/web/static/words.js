// Numbers and records as people read them.

import { h } from "./dom.js";

export function count(value) {
  const [size, unit] = [[1e12, "T"], [1e9, "G"], [1e6, "M"], [1e3, "k"]].find(([size]) => value >= 0.9995 * size) ?? [];
  return size ? `${Number((value / size).toPrecision(3))} ${unit}` : String(value);
}

export const bytes = (value) => (value < 1000 ? `${value} B` : `${count(value)}B`);
export const when = (time) => new Date(time).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

export function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export const kindOf = (id) => id.split("_")[0];
export const pathOf = (id) => `${kindOf(id)}s/${encodeURIComponent(id)}`;

export function nameOf(record) {
  if (record.steps) return record.name ?? record.steps.map((step) => step.type).join(", ");
  const known = record.card?.architecture ?? record.options.architecture ?? record.options.source ?? record.options.path;
  const made = kindOf(record.id) === "dataset" ? "condensed images" : "model";
  if (!record.lineage) return record.name ?? known ?? kindOf(record.id);
  return (record.name ?? `${known ?? made} (${record.lineage.job.slice(-4)})`) + placeInJob(record);
}

/** What tells a job's other models from its result. A checkpoint has one file; a finished model has more. */
function placeInJob({ lineage: { step, iteration }, files }) {
  if (step === null) return "";
  return `, step ${step + 1}, ${Object.keys(files).length > 1 ? `candidate ${iteration + 1}` : `iteration ${iteration}`}`;
}

export const link = (record) => h("a", { href: `#/${pathOf(record.id)}` }, h("bdi", nameOf(record)));

/** A link to a record that may have been deleted, or nothing where no `id` was cited. */
export const mention = (id, record) => id && (record ? link(record) : "deleted");
