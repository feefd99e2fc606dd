// The part of the New job form that says what to aim for, and where speed counts.

import { field, h } from "./dom.js";
import { draft, remember } from "./draft.js";
import { allOptions, optionFields, parseJson } from "./fields.js";
import { GOALS, SEARCH_OPTIONS, stepsOf } from "./goals.js";
import { rounded } from "./words.js";

const OWN_STEPS = '[\n  {"type": "prune", "budget": {"macs": 0.5}},\n  {"type": "distill", "epochs": 2}\n]';

export function goalForm(schemaOf) {
  const options = (owner, wanted) => optionFields(schemaOf, owner, wanted);
  const job = options("JobRequest", { name: ["Name", "Optional"], metric: ["Score by"], priority: ["Priority", undefined, "From −10 to 10. A higher one starts first."] });
  const { minutes, workers, ...others } = SEARCH_OPTIONS;
  const [time, cuts] = [options("Compress", { minutes, workers }), options("Compress", others)];
  const gate = options("Requirements", {
    max_drop: ["Largest loss, in points", "e.g. 1"],
    speedup: ["Least speed-up", "e.g. 1.5"],
    size_mb: ["Largest file, in MB", "e.g. 20"],
  });
  const target = options("Target", allOptions(schemaOf, "Target", {
    runtime: ["Runtime to time in"],
    device: ["Device to time on"],
    batch: ["Batch size to time at"],
    threads: ["Threads to time with"],
    length: ["Tokens to time at"],
    processor: ["Processor for int8"],
  }));
  const compute = options("JobRequest", { device: ["Compute on"], devices: ["GPUs or processes"], seed: ["Seed"], webhook: ["Webhook", "https://…"] });
  const goingOn = h("p.going-on",
    "This goes on with ", h("a", { href: `#/jobs/${draft.read().continue_from}` }, "an earlier search"), ". Its trials are kept, the minutes are added, and the goal may be another. ",
    h("button", { type: "button", onclick: searchAfresh }, "Search afresh"),
  );
  const own = h("textarea", { name: "goal.own", rows: 5, spellcheck: false, value: OWN_STEPS });
  const ownField = field("Steps, as JSON", own, [h("a", { href: "docs" }, "The API’s reference"), " has an example of each."]);

  const searches = Object.entries(GOALS).filter(([, { needs }]) => schemaOf(needs)).map(([key, { title, words, input, aim }]) => {
    const number = h("input", { type: "number", step: "any", required: true, name: `goal.${key}`, ...input });
    const steps = (hasData) => stepsOf(aim(number.valueAsNumber), { ...time.read(), ...cuts.read(), continue_from: draft.read().continue_from }, hasData);
    return { ...choice(key, title, [words[0], number, words[1]]), steps, searches: true };
  });
  const goals = [
    ...searches,
    quantizing(schemaOf("Quantize.precision")),
    { ...choice("own", "My own steps", "Prune, train, condense…"), steps: () => parseJson(own.value, "The steps are") },
  ];
  goals[0].radio.checked = true;
  const picked = () => goals.find((goal) => goal.radio.checked) ?? goals[0];

  function searchAfresh() {
    draft.update({ continue_from: undefined });
    element.dispatchEvent(new Event("input", { bubbles: true }));
  }

  const element = remember(h("div",
    goingOn,
    h("div.goals", { role: "radiogroup", ariaLabel: "Goal" }, goals.map((goal) => goal.label)),
    ownField,
    h("div.fields", job.elements, time.elements),
    h("details", h("summary", "Runtime, batch size, cuts and more"), h("div.fields", target.elements, compute.elements, cuts.elements)),
    h("details", h("summary", "Accept the result only within limits"), h("div.fields", gate.elements)),
  ));

  const [metric, runtime] = ["JobRequest.metric", "Target.runtime"].map((name) => element.querySelector(`[name="${name}"]`));
  let ownRuntime;

  return {
    element,
    isOwn: () => picked() === goals.at(-1),
    /** Hides what the picked goal makes no use of. A language model has `runtimes` of its own, the default first. */
    update(runtimes) {
      ownRuntime = runtimes?.[0];
      runtime.options[0].textContent = ownRuntime ?? schemaOf("Target.runtime").default;
      offer(runtime, runtimes?.slice(1));
      for (const goal of goals) goal.label.classList.toggle("unused", goal !== picked());
      for (const each of [...time.elements, ...cuts.elements]) each.hidden = !picked().searches;
      ownField.hidden = picked() !== goals.at(-1);
      goingOn.hidden = !(picked().searches && draft.read().continue_from);
    },
    offerMetrics: (names) => offer(metric, names),
    request({ model, dataset }) {
      const given = (part) => (Object.keys(part).length ? part : undefined);
      const limits = gate.read();
      if (limits.max_drop) limits.max_drop = rounded(limits.max_drop / 100);
      const steps = picked().steps(dataset ?? ownRuntime); // a language model writes its own data
      return { ...job.read(), model, dataset, steps, target: given({ ...(ownRuntime && { runtime: ownRuntime }), ...target.read() }), require: given(limits), ...compute.read() };
    },
  };
}

/** Leaves only these in a menu, beside its default and whichever is chosen; or all, given none. */
function offer(menu, names) {
  for (const option of menu.options) option.hidden = Boolean(names && option.value && !option.selected && !names.includes(option.value));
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
