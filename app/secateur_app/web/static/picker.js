// The card in which a model or a dataset is uploaded, or chosen from earlier ones.

import { get, poll, post, read, upload } from "./api.js";
import { badge, failure, field, fill, h } from "./dom.js";
import { tar } from "./tar.js";
import { understood } from "./understood.js";
import { bytes, link, nameOf, when } from "./words.js";

const KINDS = {
  model: { title: "Model", formats: "A .pt2, or a checkpoint: .pt, .pth, .safetensors", example: '{"input_size": [3, 64, 64], "mean": [0.5], "std": [0.5]}' },
  dataset: { title: "Dataset", formats: "Images in a folder for each class, or with masks; a zip, a tar or an .npz", example: '{"ignore_label": 255}' },
};

/** `onChange` is told the id that a job may cite, or null. */
export async function picker(kind, { number, chosen, signal, onChange }) {
  const earlier = (await get(`v1/${kind}s?limit=50`)).data.filter((asset) => asset.status !== "invalid");
  const outcome = h("div.outcome", { ariaLive: "polite" });
  const change = h("button", { type: "button", hidden: true, ariaLabel: `Change the ${kind}`, onclick: () => choose(null) }, "Change");
  const form = uploadForm(kind, outcome, choose);
  const list = h("select", { onchange: () => list.value && choose(list.value) },
    h("option", { value: "" }, "Choose…"),
    earlier.map((asset) => h("option", { value: asset.id }, `${nameOf(asset)} · ${when(asset.created_at)}`)),
  );
  if (earlier.length) form.append(field(`Or a ${kind} that is here already`, list));
  let current;

  function offer(id) {
    onChange((current = id));
    [form.hidden, change.hidden, list.value] = [Boolean(id), !id, ""];
  }

  async function choose(id) {
    offer(id);
    fill(outcome);
    if (form.isConnected) (id ? change : form.querySelector("input")).focus({ preventScroll: true });
    await poll(signal, async () => {
      if (!id || current !== id) return false;
      const asset = await read(id);
      const details = asset.status === "ready" && (await understood(asset, { brief: true }));
      if (current !== id) return false;
      if (asset.error) throw new Error(asset.error.detail);
      fill(outcome, h("p.chosen", link(asset), badge(asset.status)), details || h("p.plain", "A worker is reading it. You can go on meanwhile."));
      return !details;
    }).catch((error) => {
      offer(null);
      fill(outcome, failure(error.message, "Correct the file or its options, and upload it again."));
    });
  }

  if (chosen) choose(chosen);
  return h("section.card", { id: kind }, h("header", h("h2", h("span.number", number), KINDS[kind].title), change), form, outcome);
}

function uploadForm(kind, outcome, onSent) {
  let file;
  const caption = h("span", KINDS[kind].formats);
  const take = (given) => {
    if (!given) return;
    file = given;
    fill(caption, h("strong", h("bdi", file.name)), ` · ${bytes(file.size)}`);
    send.className = "primary unsent";
  };
  const chooser = (label, more, pack) =>
    h("label.button", label, h("input.unseen", { type: "file", ...more, onchange: ({ target }) => target.files.length && take(pack([...target.files])) }));
  const ondrop = (event) => {
    event.preventDefault();
    if (!event.dataTransfer.items[0]?.webkitGetAsEntry()?.isDirectory) return take(event.dataTransfer.files[0]);
    fill(outcome, failure("A folder cannot be dropped here.", kind === "dataset" ? "Use “Choose a folder”." : "Drop the model’s file."));
  };
  const architecture = h("input", { placeholder: "torchvision:resnet18", spellcheck: false, autocapitalize: "off" });
  const options = h("textarea", { rows: 2, placeholder: KINDS[kind].example, spellcheck: false });
  const send = h("button", "Upload");

  async function submit() {
    const given = parse(options.value.trim() || "{}", "The options are");
    if (architecture.value.trim()) given.architecture = architecture.value.trim();
    if (!file && !Object.keys(given).length) throw new Error("Choose a file first.");
    if (!file && /^(timm|torchvision):/.test(given.architecture)) given.pretrained ??= true;
    if (!file) return post(`v1/${kind}s`, given);
    const [bar, sent] = [h("progress", { ariaLabel: "Upload" }), h("p.plain")];
    fill(outcome, bar, sent);
    return upload(`v1/${kind}s`, file, given, (value, max) => {
      Object.assign(bar, { value, max });
      sent.textContent = `${bytes(value)} of ${bytes(max)}`;
    });
  }

  const onsubmit = async (event) => {
    event.preventDefault();
    send.disabled = true;
    await submit().then((asset) => void onSent(asset.id), (error) => fill(outcome, failure(error.message)));
    Object.assign(send, { disabled: false, className: "" });
  };
  return h("form", { onsubmit },
    h("div.drop", { ondrop, ondragover: (event) => event.preventDefault() },
      h("div.actions", chooser("Choose a file", {}, (files) => files[0]), kind === "dataset" && chooser("Choose a folder", { webkitdirectory: true }, tar)),
      caption,
    ),
    kind === "model" && field("Architecture", architecture, "A checkpoint needs one. With no file, a timm: or torchvision: name fetches its published weights."),
    h("details", h("summary", "More options"), field("Options, as JSON", options)),
    send,
  );
}

export function parse(text, subject) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${subject} not valid JSON: ${error.message}`);
  }
}
