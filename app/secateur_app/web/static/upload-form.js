// The form that sends a model or a dataset, with the options that say how to read it.

import { post, upload } from "./api.js";
import { failure, field, fill, h } from "./dom.js";
import { draft } from "./draft.js";
import { allOptions, optionFields, parseJson, validate } from "./fields.js";
import { tar } from "./tar.js";
import { UPLOADS } from "./upload-options.js";
import { bytes } from "./words.js";

const PUBLISHED = /^(timm|torchvision|hf):/;

/** `onSend` is given an upload as it begins: its progress bar, the promise of its record, and a way to cancel it. */
export function uploadForm(kind, { schemaOf, architectures, outcome, onSend }) {
  const { schema, summary, example, options } = UPLOADS[kind];
  const named = optionFields(schemaOf, schema, { name: [`Name of the ${kind}`, "By default the file’s"] });
  const plain = optionFields(schemaOf, schema, allOptions(schemaOf, schema, options, ["name", "architecture", "pretrained"]));
  const others = h("textarea", { name: `${schema}.json`, rows: 1, placeholder: example, spellcheck: false });
  const architecture = h("input", { name: `${schema}.architecture`, placeholder: "e.g. torchvision:resnet18", spellcheck: false, autocapitalize: "off" });
  architecture.setAttribute("list", "architectures");
  const drop = dropZone(kind, outcome);

  function send() {
    validate(element);
    const given = { ...parseJson(others.value.trim() || "{}", "The other options are"), ...named.read(), ...plain.read() };
    if (architecture.value.trim()) given.architecture = architecture.value.trim();
    const [file, lost] = [draft.files[kind], draft.read()[`${kind}.file`]];
    if (file) return sendFile(kind, file, given);
    if (lost) throw new Error(`Choose ${lost} again, or remove it.`);
    if (!(given.architecture ?? given.source ?? given.path ?? given.url)) throw new Error("Choose a file first.");
    if (PUBLISHED.test(given.architecture) && !given.url) given.pretrained ??= true;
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

  /** What was said of one file must not be taken for the next. */
  function reset() {
    element.reset();
    drop.take(undefined);
    draft.update(Object.fromEntries([...element.elements].filter(({ name }) => name).map(({ name }) => [name, undefined])));
    element.querySelector("details").open = false;
  }

  const element = h("form", { onsubmit, noValidate: true },
    drop.element,
    kind === "model" && [
      field("Architecture", architecture, "A checkpoint needs one. With no file, a timm:, torchvision: or hf: name fetches its published weights."),
      h("datalist", { id: "architectures" }, architectures.map((value) => h("option", { value }))),
    ],
    named.elements,
    h("details", h("summary", summary), h("div.fields", plain.elements), field("Other options, as JSON", others)),
    h("button", "Upload"),
  );
  return { element, reset };
}

function sendFile(kind, file, options) {
  const [bar, sent, sending] = [h("progress", { ariaLabel: "Upload" }), h("p.plain"), new AbortController()];
  function onProgress(value, max) {
    Object.assign(bar, { value, max });
    sent.textContent = `${file.name}: ${bytes(value)} of ${bytes(max)}`;
  }
  const record = upload(`v1/${kind}s`, file, options, { onProgress, signal: sending.signal });
  return { record, progress: [bar, sent], abort: () => sending.abort() };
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
  const element = h("div.drop", { ondrop, ondragover: (event) => event.preventDefault() },
    h("div.actions", chooser("Choose a file", {}, ([file]) => file), chooser("Choose a folder", { webkitdirectory: true }, tar), remove),
    caption,
  );
  return { element, take };
}
