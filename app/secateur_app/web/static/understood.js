// What the service understood of a model or a dataset.

import { get } from "./api.js";
import { facts, h, notes, table } from "./dom.js";
import { count } from "./words.js";

const MOST_CHIPS = 30;

/** `brief` keeps it to the size of a card. */
export async function understood(asset, { brief = false } = {}) {
  const previews = await get(`ui/exhibits/${asset.id}`);
  return asset.card ? ofModel(asset, previews, brief) : ofDataset(asset.summary, previews, brief);
}

function ofModel({ card, macs, params }, { layers = [] }, brief) {
  const rounded = (values) => values?.map((value) => Number(value.toPrecision(3))).join(", ");
  return [
    facts({
      Parameters: count(params),
      MACs: count(macs),
      Input: card.text ? `text, up to ${card.text.max_length} tokens` : inputsOf(card),
      Task: card.task ? card.task + (card.task_guessed ? " (guessed)" : "") : "unknown",
      Outputs: card.num_classes,
      Mean: rounded(card.mean),
      Std: rounded(card.std),
      ...(!brief && { Resize: card.resize, Channels: card.channel_order === "bgr" && "BGR", Boxes: card.detections }),
    }),
    notes([...(card.weights === "random" ? ["The weights are random. Train the model before you compress it."] : []), ...card.notes]),
    card.classes && chips(card.classes),
    layers.length > 0 && h("details", { open: !brief }, h("summary", `${layers.length} layers`), table(
      ["Layer", "Kind|wide", "Width|n", "Parameters|n", "MACs|n"],
      layers.map((layer) => [h("code", layer.name), layer.kind, layer.width, count(layer.params), count(layer.macs)]),
    )),
  ];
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
      Labels: summary.task ? `for ${summary.task}` : "none",
      Classes: summary.classes.length || null,
      ...Object.fromEntries(splits),
      Size: summary.shape?.join(" × ") ?? (strips.length > 0 && "mixed"),
    }),
    notes([...summary.notes, ...skipped, ...summary.unreadable.slice(0, brief ? 3 : 100)]),
    texts.length > 0 && table(["Text", "Label"], texts.slice(0, brief ? 3 : 10).map(({ text, label }) => [h("bdi", text), h("bdi", label)])),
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
