// The lists of jobs, models and datasets.

import { poll } from "./api.js";
import { asQuery, badge, button, empty, h, heading } from "./dom.js";
import { listing, newest } from "./listing.js";
import { givenOptions } from "./understood.js";
import { gist, loadVerdicts } from "./verdicts.js";
import { count, when } from "./words.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];

export async function jobsPage({ show, signal, query }) {
  const status = STATUSES.find((known) => known === query.get("status"));
  const compare = h("button", { title: "Tick two or more finished jobs" }, "Compare");
  const tabs = [undefined, ...STATUSES].map((value) => [value, h("a", { ariaCurrent: value === status ? "true" : null }, value ?? "all")]);
  const list = listing("jobs", {
    query, signal,
    filter: status && { status },
    headings: ["Job", "Status", "Result", "Created|n wide"],
    detail: ({ priority }) => priority !== 0 && `priority ${priority}`,
    cells: (job) => [badge(job.status), gist(job), when(job.created_at)],
    nothing: status ? empty(`No job is ${status}.`, "Show all jobs", "#/jobs") : empty("No jobs yet. A job takes a model, some data and a goal.", "Start a job", "#/"),
    prepare: loadVerdicts,
    onChange({ name, ticked: ids }) {
      for (const [value, tab] of tabs) tab.href = `#/jobs${asQuery({ status: value, name, ticked: String(ids) })}`;
      compare.disabled = ids.length < 2;
      compare.onclick = () => (location.hash = `#/compare?jobs=${ids}`);
    },
  });
  await list.refresh();
  show("Jobs", heading("Jobs", null, list.search, list.untick, compare, list.erase), h("nav.tabs", { ariaLabel: "Status" }, tabs.map(([, tab]) => tab)), list.element);
  await poll(signal, list.refresh);
}

export async function assetsPage({ show, signal, area, query }) {
  const [title, headings, cells] = area === "models"
    ? ["Models", ["Parameters|n", "MACs|n wide"], ({ card, params, macs }) => [card && count(params), card && count(macs)]]
    : ["Datasets", ["Samples|n", "Classes|n wide"], ({ summary }) => [summary && Object.values(summary.splits).reduce((a, b) => a + b).toLocaleString(), summary?.classes.length]];
  const origin = ({ lineage }) => (lineage ? h("a", { href: `#/jobs/${lineage.job}` }, lineage.step === null ? "a job’s result" : "a job’s step") : "upload");
  const upload = `#/?upload=${area.slice(0, -1)}`;
  const isRefused = (asset) => asset.status === "invalid";
  const sweep = button("Delete refused uploads", async () => list.deleteAll((await newest(area, {}, Infinity)).data.filter(isRefused)), ".danger");
  const list = listing(area, {
    query, signal,
    headings: ["Name", "Status", "From|wide", ...headings, "Created|n wide"],
    detail: (asset) => givenOptions(asset).join(" · "),
    cells: (asset) => [badge(asset.status), origin(asset), ...cells(asset), when(asset.created_at)],
    nothing: empty(`No ${area} yet.`, "Upload one", upload),
    prepare: (assets) => (sweep.hidden = !assets.some(isRefused)),
  });
  await list.refresh();
  show(title, heading(title, null, list.search, h("a.button", { href: upload }, "Upload"), list.untick, list.erase, sweep), list.element);
  await poll(signal, list.refresh);
}
