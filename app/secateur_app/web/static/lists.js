// The lists of jobs, models and datasets.

import { get, poll } from "./api.js";
import { badge, button, empty, fill, h, heading, table } from "./dom.js";
import { count, gist, link, nameOf, when } from "./words.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];

export async function jobsPage({ show, signal, query }) {
  const status = STATUSES.find((known) => known === query.get("status"));
  const picked = new Set();
  const compare = h("button", { disabled: true, title: "Tick two or more finished jobs", onclick: () => (location.hash = `#/compare?jobs=${[...picked]}`) }, "Compare");
  const tick = (job) => h("input", {
    type: "checkbox", ariaLabel: `Compare ${nameOf(job)}`, checked: picked.has(job.id), disabled: !job.result,
    onchange({ target }) {
      target.checked ? picked.add(job.id) : picked.delete(job.id);
      compare.disabled = picked.size < 2;
    },
  });
  const tab = (value) => h("a", { href: value ? `#/jobs?status=${value}` : "#/jobs", ariaCurrent: value === status ? "true" : null }, value ?? "all");
  const list = listing(`v1/jobs?${status ? `status=${status}&` : ""}`,
    ["Job", "Status", "Result", "Created|n wide"],
    (job) => [h("span.ticked", tick(job), link(job)), badge(job.status), gist(job), when(job.created_at)],
    status ? empty(`No job is ${status}.`, "Show all jobs", "#/jobs") : empty("No jobs yet. A job takes a model, some data and a goal.", "Start a job", "#/"),
  );
  await list.refresh();
  show("Jobs", heading("Jobs", null, list.search, compare), h("nav.tabs", { ariaLabel: "Status" }, [undefined, ...STATUSES].map(tab)), list.element);
  await poll(signal, list.refresh);
}

export async function assetsPage({ show, signal, area }) {
  const [title, headings, cells] = area === "models"
    ? ["Models", ["Parameters|n", "MACs|n wide"], ({ card, params, macs }) => [card && count(params), card && count(macs)]]
    : ["Datasets", ["Samples|n", "Classes|n wide"], ({ summary }) => [summary && Object.values(summary.splits).reduce((a, b) => a + b).toLocaleString(), summary?.classes.length]];
  const origin = ({ lineage }) => (lineage ? h("a", { href: `#/jobs/${lineage.job}` }, lineage.step === null ? "a job’s result" : "a job’s checkpoint") : "upload");
  const list = listing(`v1/${area}?`,
    ["Name", "Status", "From|wide", ...headings, "Created|n wide"],
    (asset) => [link(asset), badge(asset.status), origin(asset), ...cells(asset), when(asset.created_at)],
    empty(`No ${area} yet.`, "Upload one", "#/"),
  );
  await list.refresh();
  show(title, heading(title, null, list.search, h("a.button", { href: "#/" }, "Upload")), list.element);
  await poll(signal, list.refresh);
}

/** A table that follows the newest page of a list, and adds older ones when asked. */
function listing(path, headings, cells, nothing) {
  let [newest, older, hasMore, drawn] = [[], [], false, ""];
  const element = h("div.listing");
  const search = h("input", { type: "search", placeholder: "Filter by name", ariaLabel: "Filter by name", oninput: draw });
  const more = button("Show older", async () => {
    const page = await get(`${path}after=${[...newest, ...older].at(-1).id}`);
    [older, hasMore] = [[...older, ...page.data], page.has_more];
    draw();
  });

  function draw() {
    const records = [...newest, ...older];
    const matches = records.filter((record) => `${nameOf(record)} ${record.id}`.toLowerCase().includes(search.value.trim().toLowerCase()));
    const controls = () => [...element.querySelectorAll("a, input, button, [tabindex]")];
    const focus = controls().indexOf(document.activeElement);
    const rows = matches.length ? table(headings, matches.map(cells)) : h("p.plain", "No name here matches. Shorten the filter.");
    fill(element, records.length ? h("div.card", rows, hasMore && more) : nothing);
    controls()[focus]?.focus({ preventScroll: true });
  }

  async function refresh() {
    const page = await get(path);
    if (drawn === (drawn = JSON.stringify(page))) return true;
    // What new records push off the first page stays, once older ones are shown after it.
    if (older.length) older.unshift(...newest.filter((record) => record.id < page.data.at(-1)?.id));
    else hasMore = page.has_more;
    newest = page.data;
    draw();
    return true;
  }

  return { element, search, refresh };
}
