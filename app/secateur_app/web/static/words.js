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

export const rounded = (value, digits = 6) => Number(value.toPrecision(digits));
export const plural = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

/** A drop, in the form's unit. */
export const points = (drop) => plural(rounded(100 * drop, 4), "point");

/** An option's value, short enough for a line. */
export function spelt(value) {
  if (Array.isArray(value)) return value.length > 5 ? `(${value.length} values)` : value.map(spelt).join(", ");
  if (typeof value === "boolean") return value ? "yes" : "no";
  return value?.constructor === Object ? JSON.stringify(value) : String(value);
}

export const kindOf = (id) => id.split("_")[0];
export const pathOf = (id) => `${kindOf(id)}s/${encodeURIComponent(id)}`;

export const nameOf = (record) => record.label ?? record.name ?? record.steps.map((step) => step.type).join(", ");

export const link = (record) => h("a", { href: `#/${pathOf(record.id)}` }, h("bdi", nameOf(record)));

/** A link to a record that may have been deleted, or nothing where no `id` was cited. */
export const mention = (id, record) => id && (record ? link(record) : "deleted");
