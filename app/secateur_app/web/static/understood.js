// What the service understood of a model or a dataset.

import { get } from "./api.js";
import { facts, h, notes, table } from "./dom.js";
import { deployedFile } from "./files.js";
import { labelOf } from "./upload-options.js";
import { bytes, count, kindOf, spelt } from "./words.js";

const MOST_CHIPS = 30;
const LABELS = { reranking: "judgements of relevance" }; // which embedders are scored by too
const TEXT_HEADINGS = { reranking: ["Query", "Relevant passage"], question_answering: ["Question and context", "Answer"] };

/** `brief` keeps it to the size of a card. */
export async function understood(asset, { brief = false } = {}) {
  const previews = await get(`ui/exhibits/${asset.id}`);
  const given = givenOptions(asset);
  const [figures, ...rest] = asset.card ? ofModel(asset, previews, brief) : ofDataset(asset.summary, previews, brief);
  return [figures, given.length > 0 && h("p.given", h("span.plain", "Uploaded with "), given.join(" · ")), rest];
}

/** The options that it was uploaded with, which are all that tells two uploads of one file apart. */
export function givenOptions({ id, label, options }) {
  const telling = Object.entries(options).filter(([key, value]) => value !== null && value !== label && key !== "pretrained");
  return telling.map(([key, value]) => `${labelOf(kindOf(id), key)}: ${key === "url" ? value.split("?")[0] : spelt(value)}`);
}

function ofModel(asset, { layers = [] }, brief) {
  const { card, macs, params } = asset;
  const file = deployedFile(asset);
  return [
    facts({
      Parameters: count(params),
      MACs: count(macs),
      Precision: file.precision,
      File: `${bytes(file.size)} (${file.name})`,
      Input: card.text ? `text, up to ${card.text.max_length.toLocaleString()} tokens` : inputsOf(card),
      Task: card.task ? card.task.replaceAll("_", " ") + (card.task_guessed ? " (guessed)" : "") : "unknown",
      Outputs: card.num_classes,
      ...(card.text ? promptsOf(card.text) : preprocessingOf(card)),
      Boxes: card.detections,
    }),
    notes([...(card.weights === "random" ? ["The weights are random. Train the model before you compress it."] : []), ...card.notes]),
    card.classes && chips(card.classes),
    layers.length > 0 && h("details", { open: !brief }, h("summary", `${layers.length} layers`), table(
      ["Layer", "Kind|wide", "Width|n", "Parameters|n", "MACs|n"],
      layers.map((layer) => [h("code", layer.name), layer.kind, layer.width, count(layer.params), count(layer.macs)]),
    )),
  ];
}

function preprocessingOf(card) {
  const short = (values) => values?.map((value) => Number(value.toPrecision(3))).join(", ");
  return {
    Mean: short(card.mean),
    Std: short(card.std),
    Resize: card.resize,
    Crop: card.crop !== 1 && card.crop,
    Interpolation: card.interpolation !== "bilinear" && card.interpolation,
    "Channel order": card.input_size.length === 3 && card.input_size[0] === 3 && card.channel_order.toUpperCase(),
  };
}

function promptsOf({ prompt, query_prompt, document_prompt }) {
  const quoted = (text) => text && h("bdi", JSON.stringify(text));
  return { Prompt: quoted(prompt), "Query prompt": quoted(query_prompt), "Document prompt": quoted(document_prompt) };
}

function inputsOf({ input_size, inputs = [] }) {
  if (!inputs.length) return input_size.join(" × ");
  return inputs.map(({ name, shape }) => `${name}: ${shape.slice(1).join(" × ") || "one value"}`).join("; ");
}

function ofDataset(summary, { strips = [], legend = [], texts = [] }, brief) {
  const splits = Object.entries(summary.splits).map(([name, size]) => [name[0].toUpperCase() + name.slice(1), size.toLocaleString()]);
  const skipped = Object.entries(summary.skipped).map(([reason, files]) => `Left out (${reason}): ${files.toLocaleString()}`);
  const image = (src, name) => h("img", { src, alt: name ?? "A sample", title: name ?? "" });
  const named = strips[0]?.name != null;
  return [
    facts({
      Labels: summary.task ? LABELS[summary.task] ?? `for ${summary.task.replaceAll("_", " ")}` : "none",
      Classes: summary.classes.length || null,
      ...Object.fromEntries(splits),
      Size: summary.shape?.join(" × ") ?? (strips.length > 0 && "mixed"),
    }),
    notes([...summary.notes, ...skipped, ...summary.unreadable.slice(0, brief ? 3 : 100)]),
    texts.length > 0 && table(TEXT_HEADINGS[summary.task] ?? ["Text", "Label"], texts.slice(0, brief ? 3 : 10).map(({ text, label }) => [h("bdi", text), h("bdi", label)])),
    named && !brief
      ? h("div.strips", strips.map(({ name, pictures }) => h("div", h("bdi", name), h("div", pictures.map((src) => image(src, name))))))
      : h(named ? "div.samples" : "div.samples.scenes", firstOfEach(strips, named || !brief ? 10 : 3).map(([src, name]) => image(src, name))),
    legend.length
      ? h("ul.legend", legend.map(({ name, color }) => h("li", h("i", { style: `background: ${color}` }), h("bdi", name))))
      : (brief || strips.length < summary.classes.length) && chips(summary.classes),
  ];
}

function firstOfEach(strips, most) {
  const rounds = Array.from({ length: most }, (_, index) => strips.map(({ name, pictures }) => [pictures[index], name]));
  return rounds.flat().filter(([src]) => src).slice(0, most);
}

const chips = (names) => h("ul.chips", { ariaLabel: "Classes" },
  names.slice(0, MOST_CHIPS).map((name) => h("li", h("bdi", name))),
  names.length > MOST_CHIPS && h("li", `and ${names.length - MOST_CHIPS} more`),
);
