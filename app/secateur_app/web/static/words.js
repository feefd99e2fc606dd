// Numbers and records as people read them.

import { h } from "./dom.js";

export function count(value) {
  const [size, unit] = [[1e12, "T"], [1e9, "G"], [1e6, "M"], [1e3, "k"]].find(([size]) => value >= 0.9995 * size) ?? [];
  return size ? `${Number((value / size).toPrecision(3))} ${unit}` : String(value);
}

export const bytes = (value) => (value < 1000 ? `${value} B` : `${count(value)}B`);
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const points = (change) => (100 * change).toLocaleString("en", { minimumFractionDigits: 1, maximumFractionDigits: 1, signDisplay: "exceptZero" }).replace("-", "−");
export const times = (ratio) => `${ratio.toFixed(ratio < 1.95 ? 2 : 1)}×`;
export const when = (time) => new Date(time).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
export const score = (measures) => measures.top1 ?? measures.miou;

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
  return record.name ?? (record.lineage ? `${known ?? made} (${record.id.slice(-4)})` : known ?? kindOf(record.id));
}

export const link = (record) => h("a", { href: `#/${pathOf(record.id)}` }, h("bdi", nameOf(record)));

/** A link to a record that may have been deleted, or nothing where no `id` was cited. */
export const mention = (id, record) => id && (record ? link(record) : "deleted");

export function gist({ result, error, progress, status }) {
  if (status === "running" && progress) return `${Math.floor(100 * progress.fraction)}%, ${progress.phase}`;
  if (!result) return error?.code.replaceAll("_", " ");
  const [was, now] = [score(result.before), score(result.after)];
  const change = was === now ? "" : ` (${points(now - was)})`;
  return [result.speed && `${times(result.speed.speedup)} speed`, now != null && percent(now) + change].filter(Boolean).join(", ");
}
