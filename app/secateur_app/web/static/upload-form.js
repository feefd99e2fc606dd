// The form that sends a model or a dataset, with the options that say how to read it.

import { post, upload } from "./api.js";
import { failure, field, fill, h } from "./dom.js";
import { draft } from "./draft.js";
import { optionFields, parseJson, validate } from "./fields.js";
import { tar } from "./tar.js";
import { UPLOADS } from "./upload-options.js";
import { bytes } from "./words.js";

const PUBLISHED = /^(timm|torchvision|hf):/;

/** `onSend` is given an upload as it begins: its progress bar, and the promise of its record. */
export function uploadForm(kind, { schemaOf, architectures, outcome, onSend }) {
  const { schema, summary, example, options } = UPLOADS[kind];
  const plain = optionFields(schemaOf, schema, options);
  const others = h("textarea", { name: `${schema}.json`, rows: 1, placeholder: example, spellcheck: false });
  const architecture = h("input", { name: `${schema}.architecture`, placeholder: "e.g. torchvision:resnet18", spellcheck: false, autocapitalize: "off" });
  architecture.setAttribute("list", "architectures");

  function send() {
    validate(form);
    const given = { ...parseJson(others.value.trim() || "{}", "The other options are"), ...plain.read() };
    if (architecture.value.trim()) given.architecture = architecture.value.trim();
    const [file, lost] = [draft.files[kind], draft.read()[`${kind}.file`]];
    if (file) return sendFile(kind, file, given);
    if (lost) throw new Error(`Choose ${lost} again, or remove it.`);
    if (!(given.architecture ?? given.source ?? given.path)) throw new Error("Choose a file first.");
    if (PUBLISHED.test(given.architecture)) given.pretrained ??= true;
    return { record: post(`v1/${kind}s`, given) };
  }

  function onsubmit(event) {
    event.preventDefault();
    try {
      onSend(send());
    } catch (error) {
      fill(outcome, failure(error.message));
    }
  }

  const form = h("form", { onsubmit, noValidate: true },
    dropZone(kind, outcome),
    kind === "model" && [
      field("Architecture", architecture, "A checkpoint needs one. With no file, a timm:, torchvision: or hf: name fetches its published weights."),
      h("datalist", { id: "architectures" }, architectures.map((value) => h("option", { value }))),
    ],
    h("details", h("summary", summary), h("div.fields", plain.elements), field("Other options, as JSON", others)),
    h("button", "Upload"),
  );
  return form;
}

function sendFile(kind, file, options) {
  const [bar, sent] = [h("progress", { ariaLabel: "Upload" }), h("p.plain")];
  const record = upload(`v1/${kind}s`, file, options, (value, max) => {
    Object.assign(bar, { value, max });
    sent.textContent = `${bytes(value)} of ${bytes(max)}`;
  });
  return { record, progress: [bar, sent] };
}

function dropZone(kind, outcome) {
  const caption = h("span");
  const remove = h("button", { type: "button", ariaLabel: "Remove the file", onclick: () => take(undefined) }, "Remove");

  function describe() {
    const [file, name] = [draft.files[kind], draft.read()[`${kind}.file`]];
    const state = file ? bytes(file.size) : "choose it again, since the page was reloaded";
    fill(caption, name ? [h("strong", h("bdi", name)), ` · ${state}`] : UPLOADS[kind].formats);
    remove.hidden = !name;
  }

  function take(file) {
    draft.files[kind] = file;
    draft.update({ [`${kind}.file`]: file?.name });
    describe();
  }

  const chooser = (label, more, pack) => {
    const onchange = ({ target }) => {
      if (target.files.length) take(pack([...target.files]));
      target.value = ""; // or the same file could not be chosen twice
    };
    return h("label.button", label, h("input.unseen", { type: "file", onchange, ...more }));
  };

  function ondrop(event) {
    event.preventDefault();
    const { items, files } = event.dataTransfer;
    if (items[0]?.webkitGetAsEntry()?.isDirectory) fill(outcome, failure("A folder cannot be dropped here.", "Use “Choose a folder”."));
    else if (files.length) take(files[0]);
  }

  describe();
  return h("div.drop", { ondrop, ondragover: (event) => event.preventDefault() },
    h("div.actions", chooser("Choose a file", {}, ([file]) => file), chooser("Choose a folder", { webkitdirectory: true }, tar), remove),
    caption,
  );
}
