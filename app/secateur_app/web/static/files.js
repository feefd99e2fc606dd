// Downloading a record's files, and deleting the record.

import { download, remove } from "./api.js";
import { button, h, table } from "./dom.js";
import { bytes, kindOf, nameOf, pathOf } from "./words.js";

const PURPOSES = {
  "model.int8.onnx": "In int8, for ONNX Runtime on a CPU",
  "model.int4.onnx": "With weights in int4, for ONNX Runtime",
  "model.fp16.onnx": "In half precision",
  "model.onnx": "For any runtime that reads ONNX",
  "model.pt2": "For plain PyTorch",
  "model.safetensors": "For Secateur",
  "pretrained.zip": "For transformers",
  "plan.json": "The steps that give the next checkpoint these shapes",
  "tokenizer.json": "Turns text into the model’s inputs",
  "masked.pt": "For the original class, with zeros",
};

export function filesCard(asset) {
  const names = new Set([...Object.keys(PURPOSES).filter((name) => name in asset.files), ...Object.keys(asset.files)]);
  const row = (name) => {
    const save = button("Download", () => download(`v1/${pathOf(asset.id)}/files/${encodeURIComponent(name)}`, name));
    return [h("code", name), asset.card && PURPOSES[name], bytes(asset.files[name].size), Object.assign(save, { ariaLabel: `Download ${name}` })];
  };
  return h("div.card.files", table(["File", "|wide plain", "Size|n", "|n"], [...names].map(row)));
}

export const deleteButton = (record, consequence) => button("Delete", async () => {
  if (!confirm(`Delete “${nameOf(record)}”? ${consequence}`)) return;
  await remove(record.id);
  location.hash = `#/${kindOf(record.id)}s`;
}, ".danger");
