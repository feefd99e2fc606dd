// What the service understood of a model or a dataset.

import { get } from "./api.js";
import { facts, h, notes, table } from "./dom.js";
import { count } from "./words.js";

const MOST_CHIPS = 30;

/** `brief` keeps it to the size of a card. */
export async function understood(asset, { brief = false } = {}) {
  // A job's previews describe its result, and not its checkpoints.
  const owner = asset.lineage ? asset.lineage.step === null && asset.lineage.job : asset.id;
  const previews = owner ? await get(`ui/exhibits/${owner}`) : {};
  return asset.card ? ofModel(asset, previews, brief) : ofDataset(asset.summary, previews, brief);
}

function ofModel({ card, macs, params }, { layers = [] }, brief) {
  const rounded = (values) => values?.map((value) => Number(value.toPrecision(3))).join(", ");
  return [
    facts({
      Parameters: count(params),
      MACs: count(macs),
      Input: card.input_size.join(" × "),
      Output: card.num_classes ? `${card.num_classes} classes, for ${card.task}` : "not class scores",
      ...(!brief && { Mean: rounded(card.mean), Deviation: rounded(card.std) }),
    }),
    notes([...(card.weights === "random" ? ["The weights are random. Train the model before you compress it."] : []), ...card.notes]),
    card.classes && chips(card.classes),
    layers.length > 0 && h("details", { open: !brief }, h("summary", `${layers.length} layers`), table(
      ["Layer", "Kind|wide", "Width|n", "Parameters|n", "MACs|n"],
      layers.map((layer) => [h("code", layer.name), layer.kind, layer.width, count(layer.params), count(layer.macs)]),
    )),
  ];
}

function ofDataset(summary, { strips = [], legend = [] }, brief) {
  const splits = Object.entries(summary.splits).map(([name, size]) => [name[0].toUpperCase() + name.slice(1), size.toLocaleString()]);
  const skipped = Object.entries(summary.skipped).map(([reason, files]) => `Left out (${reason}): ${files.toLocaleString()}`);
  const image = (src, name) => h("img", { src, alt: name ?? "A sample", title: name ?? "" });
  const named = strips[0]?.name != null;
  return [
    facts({
      Labels: summary.task ? `${summary.classes.length} classes${legend.length ? ", in masks" : ""}` : "none",
      ...Object.fromEntries(splits),
      Size: summary.shape?.join(" × ") ?? "mixed",
    }),
    notes([...summary.notes, ...skipped, ...summary.unreadable.slice(0, brief ? 3 : 100)]),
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
