// The first page: a model, a dataset and a goal.

import { find, get, key, post } from "./api.js";
import { button, failure, fill, h, heading, keepInAddress, notes, reshow, showAlert } from "./dom.js";
import { draft } from "./draft.js";
import { loadSchemas, validate } from "./fields.js";
import { deployedFile } from "./files.js";
import { goalForm } from "./goal-form.js";
import { applying, continuing, draftOf } from "./goals.js";
import { picker } from "./picker.js";
import { bytes, nameOf } from "./words.js";

const KINDS = ["model", "dataset"];
const TYPING_MS = 300;

export async function newJobPage({ show, signal, query }) {
  const [schemaOf, { architectures, decoders }, earlier] = await Promise.all([loadSchemas(), get("ui/choices"), jobOfLink(query)]);
  if (signal.aborted) return;
  takeFromAddress(query, earlier && draftOf(earlier.job, schemaOf));

  const goal = goalForm(schemaOf);
  const pickers = KINDS.map((kind) => picker(kind, { schemaOf, architectures, signal, onChange, onReady }));
  const [model, dataset] = pickers;
  const [command, pairing, remarks, refusal] = [h("code"), h("div", { id: "pairing" }), h("div", { id: "remarks" }), h("div")];
  const inputs = () => ({ model: model.state.id, dataset: dataset.state.id });
  const decoder = () => decoders[model.state.ready?.card.task];
  const obstacle = () => pickers.map((each) => each.obstacle()).find(Boolean);
  const anyway = button("Start without the check", () => submit({ unchecked: true }));
  let checked; // the promise of the service's view of the pair
  let typing; // the timer of the next review

  function oninput() {
    fill(refusal);
    fill(remarks);
    update();
  }

  function update() {
    goal.update(decoder()?.runtimes);
    model.allowNone(goal.isOwn());
    try {
      command.textContent = curl(goal.request(inputs()));
    } catch (error) {
      command.textContent = `# ${error.message}`;
    }
    reviewSoon();
  }

  /** Whatever keeps a review from being made, Start will say. */
  function reviewSoon() {
    clearTimeout(typing);
    typing = setTimeout(() => signal.aborted || obstacle() || review().catch(() => {}), TYPING_MS);
  }

  function onReady() {
    update();
    checkPair();
  }

  function onChange() {
    oninput();
    checkPair();
  }

  async function checkPair() {
    fill(pairing);
    goal.offerMetrics(decoder()?.metrics);
    const ready = pickers.every(({ state }) => state.ready);
    const asked = (checked = ready && get(`ui/pairing?${new URLSearchParams(inputs())}`).catch((error) => showAlert(error.message)));
    const answer = await asked;
    if (!answer || asked !== checked) return;
    fill(pairing, answer.mismatch ? failure("This model and this dataset do not go together.", answer.mismatch) : notes(answer.notes));
    goal.offerMetrics(answer.metrics);
  }

  /** Shows what the service has against the request as it stands, and says whether it may start. */
  async function review() {
    if (goal.element.querySelector(".goal:not(.unused) :invalid")) return false;
    const [asked, request] = [typing, goal.request(inputs())];
    const answer = await post("ui/review", request);
    if (asked === typing) {
      fill(refusal, answer.refusal && failure(answer.refusal));
      fill(remarks, notes([...answer.notes, ...metAlready(request, model.state.ready)]));
    }
    return !answer.refusal;
  }

  async function submit({ unchecked = false } = {}) {
    clearTimeout(typing);
    try {
      if (obstacle()) throw new Error(obstacle());
      validate(goal.element);
      if (!unchecked && pickers.every(({ state }) => state.id) && !checked) {
        return fill(refusal, failure("The model and the dataset can be checked against each other once a worker has read both.", anyway));
      }
      if ((await checked)?.mismatch) throw new Error("Change the model or the dataset first: they do not go together.");
      const request = goal.request(inputs());
      if (await review()) location.hash = `#/jobs/${(await post("v1/jobs", request)).id}`;
    } catch (error) {
      fill(refusal, failure(error.message));
    }
  }

  const clear = button("Clear the form", () => {
    draft.clear();
    reshow();
  });
  for (const each of pickers) each.restore();
  oninput();
  show("New job", h("div", { oninput },
    heading("Make a model smaller and faster", null, clear),
    h("p.plain", "Send a model, some of its data and a goal. You get files to deploy, and a report with the evidence."),
    earlier?.advice && notes([earlier.advice]),
    h("div.pickers", pickers.map((each) => each.card)),
    pairing,
    h("section.card", { id: "goal" },
      h("h2", h("span.number", 3), "Goal"),
      goal.element,
      remarks,
      refusal,
      h("div.actions", button("Start", submit, ".primary")),
      h("details", { open: true }, h("summary", "The same request with curl"), h("pre", { tabIndex: 0 }, command)),
    ),
  ));
  pickers[KINDS.indexOf(query.get("upload"))]?.open();
  if (earlier === null) showAlert("That job has been deleted, so its goal cannot be filled in.");
}

/** The job that a link asks for: `like` another, to `continue` one, or with one's `plan`. Null where that is gone. */
async function jobOfLink(query) {
  const way = ["like", "continue", "plan"].find((name) => query.has(name));
  const job = way && (await find(query.get(way)));
  if (!job) return way && null;
  if (way !== "plan") return { job: way === "like" ? job : continuing(job) };
  const searches = query.has("trial") ? await get(`ui/searches/${job.id}`) : [];
  const trial = searches.find(({ step }) => step === Number(query.get("step")))?.rows.find(({ number }) => number === Number(query.get("trial")));
  const plan = query.has("trial") ? trial?.plan : job.result?.plan;
  if (!plan?.length) throw new Error("That job has no such plan.");
  return { job: applying(job, plan), advice: `The plan of “${nameOf(job)}” is filled in below. Upload or choose a model of the same architecture.` };
}

/** A search for a file no smaller than the model's own has nothing to do. */
function metAlready({ steps }, model) {
  const [limit, file] = [steps[0]?.budget?.size_mb, model && deployedFile(model)];
  return file && file.size <= 1e6 * limit ? [`The model’s file has ${bytes(file.size)}, so it fits into ${limit} MB already. Ask for less.`] : [];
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
