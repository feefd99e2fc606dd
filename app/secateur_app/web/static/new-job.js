// The first page: a model, a dataset and a goal.

import { key, post } from "./api.js";
import { button, failure, field, fill, h } from "./dom.js";
import { parse, picker } from "./picker.js";

const OWN_STEPS = '[\n  {"type": "prune", "budget": {"macs": 0.5}},\n  {"type": "distill", "epochs": 2}\n]';

const number = (ariaLabel, value, limits) => h("input", { type: "number", step: "any", required: true, ariaLabel, value, ...limits });
const rounded = (value) => Number(value.toPrecision(4));

export async function newJobPage({ show, signal, query }) {
  const inputs = {};
  const goal = goalCard(inputs);
  const cards = ["model", "dataset"].map((kind, index) => {
    const onChange = (id) => {
      inputs[kind] = id ?? undefined;
      goal.update();
    };
    return picker(kind, { number: index + 1, chosen: query.get(kind), signal, onChange });
  });
  show("New job",
    h("h1", "Make a model smaller and faster"),
    h("p.plain", "Send a model, some of its data and a goal. You get ONNX and PyTorch files, and a report with the evidence."),
    h("div.pickers", await Promise.all(cards)),
    goal.card,
  );
}

function goalCard(inputs) {
  const speedup = number("Times as fast", 2, { min: 1.01 });
  const drop = number("Points of accuracy", "1.0", { min: 0, max: 99 });
  const kept = number("Percent of the parameters", 50, { min: 0.1, max: 100 });
  const minutes = number(null, 5, { min: 0.1 });
  const [batch, threads] = [0, 1].map(() => number(null, 1, { min: 1, step: 1 }));
  const name = h("input", { maxLength: 255, placeholder: "Optional" });
  const own = h("textarea", { rows: 5, spellcheck: false, value: OWN_STEPS });
  const ownField = field("Steps, as JSON", own, [h("a", { href: "docs" }, "The API’s reference"), " has an example of each."]);
  const minutesField = field("Minutes to search", minutes);

  const search = (aim) => [{ type: "compress", ...aim, minutes: minutes.valueAsNumber }];
  const within = (budget) => (inputs.dataset ? search({ budget }) : [{ type: "prune", budget }]);
  const goals = [
    ["Faster", ["Make it", speedup, "times as fast"], () => within({ latency: rounded(1 / speedup.valueAsNumber) })],
    ["As fast as can be", ["Lose at most", drop, "points of accuracy"], () => search({ max_drop: rounded(drop.valueAsNumber / 100) })],
    ["Smaller", ["Keep", kept, "% of the parameters"], () => within({ params: rounded(kept.valueAsNumber / 100) })],
    ["My own steps", ["Prune, train, condense…"], () => parse(own.value, "The steps are")],
  ].map(([title, words, steps], index) => {
    const radio = h("input", { type: "radio", name: "goal", checked: !index, ariaLabel: title });
    const oninput = () => (radio.checked = true);
    return { radio, steps, label: h("label.goal", { oninput }, radio, h("strong", title), h("span", words)) };
  });

  const request = () => ({
    name: name.value.trim() || undefined,
    model: inputs.model,
    dataset: inputs.dataset,
    steps: goals.find((goal) => goal.radio.checked).steps(),
    target: batch.value === "1" && threads.value === "1" ? undefined : { batch: batch.valueAsNumber, threads: threads.valueAsNumber },
  });

  const [command, refusal, advice] = [h("code"), h("div"), h("p.plain")];
  const start = button("Start", async () => {
    try {
      const unsent = document.querySelector("form:not([hidden]) > .unsent")?.closest("section").id;
      if (unsent) throw new Error(`The ${unsent} is not uploaded yet. Press Upload, and wait for it to be sent.`);
      if (!inputs.model && ownField.hidden) throw new Error("Upload or choose a model first.");
      if (form.reportValidity()) location.hash = `#/jobs/${(await post("v1/jobs", request())).id}`;
    } catch (error) {
      fill(refusal, failure(error.message));
    }
  }, ".primary");

  function update() {
    ownField.hidden = !goals.at(-1).radio.checked;
    minutesField.hidden = !ownField.hidden;
    advice.textContent = inputs.model && !inputs.dataset ? "With no dataset, pruning costs far more accuracy, and nothing is scored." : "";
    fill(refusal);
    try {
      command.textContent = curl(request());
    } catch (error) {
      command.textContent = `# ${error.message}`;
    }
  }

  const form = h("form", { oninput: update, onsubmit: (event) => event.preventDefault() },
    h("div.goals", { role: "radiogroup", ariaLabel: "Goal" }, goals.map((goal) => goal.label)),
    ownField,
    h("div.fields", field("Name", name), minutesField, field("Batch size to time at", batch), field("Threads to time with", threads)),
    refusal,
    h("div.actions", start, advice),
    h("details", { open: true }, h("summary", "The same request with curl"), h("pre", { tabIndex: 0 }, command)),
  );
  update();
  return { update, card: h("section.card", { id: "goal" }, h("h2", h("span.number", 3), "Goal"), form) };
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
