// The card in which a model or a dataset is uploaded, or chosen from earlier ones.

import { get, poll, read, remove } from "./api.js";
import { badge, failure, fill, h, patch } from "./dom.js";
import { draft, remember } from "./draft.js";
import { earlierForm } from "./earlier.js";
import { evidence } from "./evidence.js";
import { understood } from "./understood.js";
import { uploadForm } from "./upload-form.js";
import { link } from "./words.js";

const KINDS = {
  model: { number: 1, title: "Model", without: "Go on without a model", cost: "Only a condense step can do without one." },
  dataset: { number: 2, title: "Dataset", without: "Go on without data", cost: "Pruning then costs far more accuracy, and nothing is scored. A language model writes its own." },
};

/** `onChange` is called when the cited id changes, and `onReady` once a worker has read that record. */
export function picker(kind, { schemaOf, architectures, signal, onChange, onReady }) {
  const { number, title, without, cost } = KINDS[kind];
  const outcome = h("div.outcome", { ariaLive: "polite" });
  const change = h("button", { type: "button", ariaLabel: `Change the ${kind}`, onclick: startOver }, "Change");
  const form = uploadForm(kind, { schemaOf, architectures, outcome, onSend });
  const earlier = earlierForm(kind, choose);
  const skip = h("input", { type: "checkbox", name: `${kind}.without`, value: "yes" });
  const skipping = h("label.without", skip, h("span", without, h("small", cost)));
  const ways = remember(h("div", form.element, earlier.element, skipping));
  const state = { id: undefined, ready: null }; // `ready` is the record, once a worker has read it

  function cite(id) {
    Object.assign(state, { id: id ?? undefined, ready: null });
    draft.update({ [kind]: id, ...(id && { [skip.name]: [] }) });
    skip.checked &&= !id;
    [ways.hidden, change.hidden] = [Boolean(id), !id];
    if (!id) earlier.refresh();
    onChange();
  }

  function startOver() {
    form.reset();
    return choose(null);
  }

  function onSend({ record, progress, abort }) {
    const upload = { progress, cancelled: false, cancel: () => ((upload.cancelled = true), abort?.()) };
    upload.done = record
      .then(({ id }) => upload.cancelled || draft.update({ [kind]: id, [`${kind}.sent`]: id }))
      .finally(() => draft.uploads[kind] === upload && delete draft.uploads[kind]);
    draft.uploads[kind] = upload;
    follow();
  }

  async function follow() {
    const upload = draft.uploads[kind];
    [ways.hidden, change.hidden] = [true, true];
    fill(outcome, upload.progress, h("p", h("button", { type: "button", onclick: upload.cancel }, "Stop the upload")));
    const error = await upload.done.then(() => null, (error) => error);
    if (signal.aborted) return;
    if (error && !upload.cancelled) refuse(error);
    else choose(draft.read()[kind]);
  }

  /** The file and its options stay, to be sent again. */
  function refuse(error) {
    if (signal.aborted) return;
    cite(null);
    if (error.status === 404) {
      form.reset();
      fill(outcome, failure(`The ${kind} that was chosen has been deleted.`, "Upload or choose another."));
    } else if (error.status === 0) {
      fill(outcome, failure("The connection to the service broke off.", "Press Upload again once it is back."));
    } else {
      const isAtFault = error.status === 422 || error.code?.startsWith("invalid_");
      fill(outcome, failure(error.message, ...(isAtFault ? ["Correct the file or its options, and upload it again."] : [])));
    }
  }

  async function choose(id) {
    cite(id);
    fill(outcome);
    if (ways.isConnected) (id ? change : form.element.querySelector("input")).focus({ preventScroll: true });
    if (id) await poll(signal, () => look(id)).catch((error) => state.id === id && refuse(error));
  }

  /** Shows what is known of the record, and says whether to look again. */
  async function look(id) {
    const asset = await read(id);
    const ready = asset.status === "ready";
    const details = ready ? [await understood(asset, { brief: true }), await evidence(asset)] : h("p.plain", await waiting());
    if (state.id !== id || signal.aborted) return false;
    if (asset.error) {
      // The reason is all that is left of a refused upload, and it is about to be shown.
      if (id === draft.read()[`${kind}.sent`]) await remove(id).catch(() => {});
      throw Object.assign(new Error(asset.error.detail), { code: asset.error.code });
    }
    patch(outcome, h("p.chosen", link(asset), badge(asset.status)), details);
    if (!ready) return true;
    state.ready = asset;
    form.reset();
    onReady();
    return false;
  }

  /** Why a job cannot start from this card, if it cannot. Leaving an input out must be asked for. */
  function obstacle() {
    if (draft.uploads[kind]) return `The ${kind} is still being sent. Wait for that to end.`;
    if (state.id || (skip.checked && !skipping.hidden)) return null;
    const otherwise = skipping.hidden ? "" : `, or tick “${without}”`;
    if (draft.files[kind]) return `The ${kind} is not uploaded yet. Press Upload${otherwise}.`;
    return `There is no ${kind} yet. Upload one, or choose one and press Use${otherwise}.`;
  }

  return {
    state,
    obstacle,
    allowNone: (allowed) => (skipping.hidden = !allowed),
    restore: () => (draft.uploads[kind] ? follow() : choose(draft.read()[kind])),
    /** Shows the upload form, unless a file is on its way or waits in it already. */
    open: () => (state.id ? startOver() : form.element.querySelector("input").focus({ preventScroll: true })),
    card: h("section.card", { id: kind }, h("header", h("h2", h("span.number", number), title), change), ways, outcome),
  };
}

async function waiting() {
  const workers = (await get("v1/workers")).data;
  if (workers.some((worker) => worker.healthy)) return "A worker is reading it. You can go on meanwhile.";
  return workers.length ? `It waits, since no worker is healthy: ${workers[0].trouble}` : "It waits, since no worker is running.";
}
