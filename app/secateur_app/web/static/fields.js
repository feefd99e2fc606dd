// Form fields for a request's options. The service's schema gives their types, limits and choices.

import { get } from "./api.js";
import { field, h, withCode } from "./dom.js";
import { inWords } from "./upload-options.js";
import { spelt } from "./words.js";

/** A function from a path such as "Target" or "Target.runtime" to its schema, or to undefined where there is none. */
export async function loadSchemas() {
  const { schemas } = (await get("openapi.json")).components;
  const resolve = ({ $ref, anyOf, items, ...own }) => ({
    ...($ref && schemas[$ref.split("/").at(-1)]),
    ...(anyOf && resolve(anyOf[0])), // the other is null
    ...(items && { items: resolve(items) }),
    ...own,
  });
  return (path) => {
    const [owner, name] = path.split(".");
    const found = name ? schemas[owner]?.properties[name] : schemas[owner];
    return found && resolve(found);
  };
}

/** `worded`, and then every other option of `owner` but those `leftOut`, in the schema's own words. */
export function allOptions(schemaOf, owner, worded, leftOut = []) {
  const rest = Object.keys(schemaOf(owner).properties).filter((key) => !(key in worded || leftOut.includes(key)));
  const hint = (key) => withCode(schemaOf(owner).properties[key].description?.split("\n\n")[0] ?? "");
  return { ...worded, ...Object.fromEntries(rest.map((key) => [key, [inWords(key), undefined, hint(key)]])) };
}

/**
 * A field for each option in `wanted`, which maps a name to its label, placeholder and hint.
 * `read` gives the options that are filled in. A control's name is its path, as "Target.batch".
 */
export function optionFields(schemaOf, owner, wanted) {
  const fields = Object.entries(wanted).flatMap(([key, [label, placeholder, hint]]) => {
    const name = `${owner}.${key}`;
    const schema = schemaOf(name);
    return schema ? [{ key, ...optionField(schema, { name, label, placeholder, hint }) }] : [];
  });
  return {
    elements: fields.map(({ element }) => element),
    read: () => Object.fromEntries(fields.map(({ key, read }) => [key, read()]).filter(([, value]) => value !== undefined)),
  };
}

function optionField(schema, { name, label, placeholder = schema.default ?? "", hint }) {
  if (schema.items?.enum) return tickBoxes(schema.items.enum, name, label, hint);
  const typed = (control, convert) => ({
    element: field(label, Object.assign(control, { name, ariaLabel: label }), hint),
    read: () => (control.value.trim() ? convert(control.value.trim()) : undefined),
  });
  const unset = schema.default == null ? placeholder || "automatic" : spelt(schema.default);
  const menu = (choices) => h("select",
    h("option", { value: "" }, unset),
    choices.filter((choice) => choice !== unset).map((choice) => h("option", choice)),
  );
  const text = { placeholder, spellcheck: false, autocapitalize: "off" };

  if (schema.enum) return typed(menu(schema.enum), String);
  if (schema.type === "boolean") return typed(menu(["yes", "no"]), (given) => given === "yes");
  if (schema.type === "object") return typed(h("textarea", { rows: 1, ...text }), (given) => parseJson(given, `${label}:`));
  if (schema.type === "string") return typed(h("input", text), String);
  if (schema.items?.type === "string") return typed(h("textarea", { rows: 1, ...text }), names);
  if (schema.items) return typed(h("input", text), (given) => numbers(given, label));
  const limits = { min: schema.minimum ?? schema.exclusiveMinimum ?? "", max: schema.maximum ?? "" };
  return typed(h("input", { type: "number", step: schema.type === "integer" ? 1 : "any", placeholder, ...limits }), Number);
}

function tickBoxes(choices, name, label, hint) {
  const boxes = choices.map((value) => h("input", { type: "checkbox", name, value }));
  const ticked = () => boxes.filter((box) => box.checked).map((box) => box.value);
  return {
    element: h("fieldset.field", h("legend", label), h("div.ticks", boxes.map((box) => h("label", box, box.value))), hint && h("small", hint)),
    read: () => (ticked().length ? ticked() : undefined),
  };
}

/** From "3, 64, 64", "3x64x64", or a list pasted from Python. */
function numbers(text, label) {
  const values = text.split(/[\s,x×()[\]]+/).filter(Boolean).map(Number);
  if (!values.length || !values.every(Number.isFinite)) throw new Error(`${label}: write numbers, with commas between them.`);
  return values;
}

/** One on each line, or with commas between them, or a list pasted from JSON or Python. */
function names(text) {
  const quoted = /^[[(]\s*["']/.test(text) && [...text.matchAll(/(["'])(.*?)\1/g)].map((match) => match[2]);
  return quoted || text.split(text.includes("\n") ? "\n" : ",").map((name) => name.trim()).filter(Boolean);
}

export function parseJson(text, subject) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${subject} not valid JSON: ${error.message}`);
  }
}

/** Throws for the first control in use that holds a bad value, and brings it into view. */
export function validate(root) {
  const control = [...root.querySelectorAll(":is(input, select, textarea):invalid")].find((each) => !each.closest("[hidden], .unused"));
  if (!control) return;
  control.closest("details")?.setAttribute("open", "");
  control.focus();
  throw new Error(`${control.ariaLabel}: ${control.validationMessage}`);
}
