// The part of the New job form that says what to aim for, and where speed counts.

import { field, h } from "./dom.js";
import { remember } from "./draft.js";
import { optionFields, parseJson } from "./fields.js";
import { GOALS, MINUTES, stepsOf } from "./goals.js";

const OWN_STEPS = '[\n  {"type": "prune", "budget": {"macs": 0.5}},\n  {"type": "distill", "epochs": 2}\n]';

export function goalForm(schemaOf) {
  const options = (owner, wanted) => optionFields(schemaOf, owner, wanted);
  const job = options("JobRequest", { name: ["Name", "Optional"], metric: ["Score by"] });
  const time = options("Compress", { minutes: ["Minutes to search", MINUTES] });
  const cuts = options("Compress", { cuts: ["What may be cut", "", "With none ticked, all that suit the model."], crop: ["May crop images"] });
  const gate = options("Requirements", {
    max_drop: ["Largest loss", "e.g. 0.01", "Of the score: 0.01 is one point."],
    speedup: ["Least speed-up", "e.g. 1.5"],
    size_mb: ["Largest file, in MB", "e.g. 20"],
  });
  const target = options("Target", {
    runtime: ["Runtime to time in"],
    device: ["Device to time on"],
    batch: ["Batch size to time at"],
    threads: ["Threads to time with"],
    length: ["Tokens to time at"],
  });
  const compute = options("JobRequest", { device: ["Compute on"], devices: ["GPUs or processes"], seed: ["Seed"], priority: ["Priority"] });
  const own = h("textarea", { name: "goal.own", rows: 5, spellcheck: false, value: OWN_STEPS });
  const ownField = field("Steps, as JSON", own, [h("a", { href: "docs" }, "The API’s reference"), " has an example of each."]);

  const searches = Object.entries(GOALS).filter(([, { needs }]) => schemaOf(needs)).map(([key, { title, words, input, aim }]) => {
    const number = h("input", { type: "number", step: "any", required: true, name: `goal.${key}`, ...input });
    const steps = (hasData) => stepsOf(aim(number.valueAsNumber), { ...time.read(), ...cuts.read() }, hasData);
    return { ...choice(key, title, [words[0], number, words[1]]), steps, searches: true };
  });
  const goals = [
    ...searches,
    quantizing(schemaOf("Quantize.precision")),
    { ...choice("own", "My own steps", "Prune, train, condense…"), steps: () => parseJson(own.value, "The steps are") },
  ];
  goals[0].radio.checked = true;
  const picked = () => goals.find((goal) => goal.radio.checked) ?? goals[0];

  const element = remember(h("div",
    h("div.goals", { role: "radiogroup", ariaLabel: "Goal" }, goals.map((goal) => goal.label)),
    ownField,
    h("div.fields", job.elements, time.elements),
    h("details", h("summary", "Runtime, batch size, cuts and more"), h("div.fields", target.elements, compute.elements), cuts.elements),
    h("details", h("summary", "Accept the result only within limits"), h("div.fields", gate.elements)),
  ));

  return {
    element,
    isOwn: () => picked() === goals.at(-1),
    /** Hides the fields that the picked goal makes no use of. */
    update() {
      for (const goal of goals) goal.label.classList.toggle("unused", goal !== picked());
      for (const each of [...time.elements, ...cuts.elements]) each.hidden = !picked().searches;
      ownField.hidden = picked() !== goals.at(-1);
    },
    request({ model, dataset }) {
      const given = (part) => (Object.keys(part).length ? part : undefined);
      return { ...job.read(), model, dataset, steps: picked().steps(dataset), target: given(target.read()), require: given(gate.read()), ...compute.read() };
    },
  };
}

function quantizing(precisions) {
  const menu = precisions && h("select", { name: "Quantize.precision", ariaLabel: "Precision" }, precisions.enum.map((name) => h("option", name)));
  return { ...choice("quantize", "Fewer bits", ["Keep every weight, in", menu ?? " int8"]), steps: () => [{ type: "quantize", precision: menu?.value }] };
}

function choice(value, title, words) {
  const radio = h("input", { type: "radio", name: "goal", value, ariaLabel: title });
  const oninput = () => radio.checked || radio.click();
  return { radio, label: h("label.goal", { oninput }, radio, h("strong", title), h("span", words)) };
}
