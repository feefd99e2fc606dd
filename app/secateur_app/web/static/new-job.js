// The first page: a model, a dataset and a goal.

import { find, get, key, post } from "./api.js";
import { button, failure, fill, h, heading, keepInAddress, notes, showAlert } from "./dom.js";
import { draft } from "./draft.js";
import { loadSchemas, validate } from "./fields.js";
import { goalForm } from "./goal-form.js";
import { draftOf } from "./goals.js";
import { picker } from "./picker.js";

const KINDS = ["model", "dataset"];

export async function newJobPage({ show, signal, query }) {
  const [schemaOf, architectures, earlier] = await Promise.all([loadSchemas(), get("ui/architectures"), find(query.get("like"))]);
  if (signal.aborted) return;
  takeFromAddress(query, earlier && draftOf(earlier, schemaOf));

  const goal = goalForm(schemaOf);
  const pickers = KINDS.map((kind) => picker(kind, { schemaOf, architectures, signal, onChange, onReady: checkPair }));
  const [model, dataset] = pickers;
  const [command, pairing, refusal] = [h("code"), h("div", { id: "pairing" }), h("div")];
  const inputs = () => ({ model: model.state.id, dataset: dataset.state.id });
  const anyway = button("Start without the check", () => submit({ unchecked: true }));
  let checked; // the promise of the service's view of the pair

  function update() {
    goal.update();
    model.allowNone(goal.isOwn());
    try {
      command.textContent = curl(goal.request(inputs()));
    } catch (error) {
      command.textContent = `# ${error.message}`;
    }
  }

  function oninput() {
    fill(refusal);
    update();
  }

  function onChange() {
    oninput();
    checkPair();
  }

  async function checkPair() {
    fill(pairing);
    const ready = pickers.every(({ state }) => state.ready);
    const asked = (checked = ready && get(`ui/pairing?${new URLSearchParams(inputs())}`).catch((error) => showAlert(error.message)));
    const answer = await asked;
    if (!answer || asked !== checked) return;
    fill(pairing, answer.mismatch ? failure("This model and this dataset do not go together.", answer.mismatch) : notes(answer.notes));
    if (refusal.contains(anyway)) fill(refusal);
  }

  async function submit({ unchecked = false } = {}) {
    try {
      const obstacle = pickers.map((each) => each.obstacle()).find(Boolean);
      if (obstacle) throw new Error(obstacle);
      validate(goal.element);
      if (!unchecked && pickers.every(({ state }) => state.id) && !checked) {
        return fill(refusal, failure("The model and the dataset can be checked against each other once a worker has read both.", anyway));
      }
      if ((await checked)?.mismatch) throw new Error("Change the model or the dataset first: they do not go together.");
      location.hash = `#/jobs/${(await post("v1/jobs", goal.request(inputs()))).id}`;
    } catch (error) {
      fill(refusal, failure(error.message));
    }
  }

  const clear = button("Clear the form", () => {
    draft.clear();
    dispatchEvent(new HashChangeEvent("hashchange"));
  });
  for (const each of pickers) each.restore();
  update();
  show("New job", h("div", { oninput },
    heading("Make a model smaller and faster", null, clear),
    h("p.plain", "Send a model, some of its data and a goal. You get ONNX and PyTorch files, and a report with the evidence."),
    h("div.pickers", pickers.map((each) => each.card)),
    pairing,
    h("section.card", { id: "goal" },
      h("h2", h("span.number", 3), "Goal"),
      goal.element,
      refusal,
      h("div.actions", button("Start", submit, ".primary")),
      h("details", { open: true }, h("summary", "The same request with curl"), h("pre", { tabIndex: 0 }, command)),
    ),
  ));
  if (query.has("like") && !earlier) showAlert("That job has been deleted, so its goal cannot be filled in.");
}

/** Moves what a link asks for into the draft. Left in the address, it would undo later changes on Back. */
function takeFromAddress(query, ofJob) {
  if (ofJob) {
    draft.clear();
    draft.update(ofJob);
  }
  for (const kind of KINDS.filter((kind) => query.get(kind))) draft.update({ [kind]: query.get(kind) });
  keepInAddress({});
}

function curl(request) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoted(new URL("v1/jobs", location).href)}`,
    key.get() && '-H "Authorization: Bearer $SECATEUR_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${quoted(JSON.stringify(request))}`,
  ].filter(Boolean).join(" \\\n  ");
}
