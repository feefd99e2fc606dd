// Downloading a record's files, and renaming or deleting the record.

import { download, remove, rename } from "./api.js";
import { button, h, reshow, table } from "./dom.js";
import { bytes, kindOf, nameOf, pathOf } from "./words.js";

/** Those to deploy come first, the likeliest at the top. */
const PURPOSES = {
  "model.gguf": "For llama.cpp",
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

const namesOf = ({ files }) => [...new Set([...Object.keys(PURPOSES).filter((name) => name in files), ...Object.keys(files)])];

/** The file that stands for a model. Records of earlier releases have their precision only in its name. */
export function deployedFile(model) {
  const [name] = namesOf(model);
  return { name, size: model.files[name].size, precision: model.precision ?? name.match(/^model\.(\w+)\.onnx$/)?.[1] ?? "float" };
}

export function filesCard(asset) {
  const row = (name) => {
    const save = button("Download", () => download(`v1/${pathOf(asset.id)}/files/${encodeURIComponent(name)}`, name));
    return [h("code", name), asset.card && PURPOSES[name], bytes(asset.files[name].size), Object.assign(save, { ariaLabel: `Download ${name}` })];
  };
  return h("div.card.files", table(["File", "|wide plain", "Size|n", "|n"], namesOf(asset).map(row)));
}

export const renameButton = (record) => button("Rename", async () => {
  const name = prompt(`A new name for this ${kindOf(record.id)}:`, record.name ?? "");
  if (name === null) return;
  await rename(record.id, name.trim() || null);
  reshow();
});

export const deleteButton = (record, consequence) => button("Delete", async () => {
  if (!confirm(`Delete “${nameOf(record)}”? ${consequence}`)) return;
  await remove(record.id);
  location.hash = `#/${kindOf(record.id)}s`;
}, ".danger");
