// A live table of records, with a search, tick boxes and older pages. The address holds its state.

import { get, getForIds, remove } from "./api.js";
import { asQuery, button, h, keepInAddress, liveTable, showAlert } from "./dom.js";
import { link, nameOf } from "./words.js";

const PAGE = 50;
const LARGEST_PAGE = 200;

/** `cells` gives a record's row after its name, and `detail` what stands under that. `prepare` may fetch what they need. */
export function listing(area, { query, signal, filter = {}, headings, cells, detail, nothing, prepare, onChange }) {
  const ticked = new Set(query.get("ticked")?.split(","));
  let [wanted, records, latest, kept] = [Number(query.get("rows")) || PAGE, [], 0, null];
  const rows = liveTable(headings);
  const noMatch = h("p.plain", "No name matches. Shorten the filter.");
  const more = button("Show older", () => {
    wanted += PAGE;
    return refresh();
  });
  const card = h("div.card", rows.element, noMatch, more);
  const search = h("input", {
    type: "search", placeholder: "Filter by name", ariaLabel: "Filter by name", value: query.get("name") ?? "",
    oninput() {
      wanted = PAGE;
      refresh().catch((error) => showAlert(error.message));
    },
  });
  const erase = button("Delete", () => deleteAll(chosen()), ".danger");
  const untick = button("Untick all", () => {
    ticked.clear();
    return refresh();
  });
  // Ticks outlast a filter, so that any jobs can be compared; but nothing out of sight is deleted.
  const chosen = () => records.filter((record) => ticked.has(record.id));

  function keep() {
    const state = { ...filter, name: search.value.trim(), ticked: [...ticked].join(","), rows: wanted > PAGE && wanted };
    // A poll may fall between a link's new address and the page that it leads to.
    if (kept !== (kept = asQuery(state))) keepInAddress(state);
    erase.disabled = !chosen().length;
    untick.hidden = !ticked.size;
    untick.textContent = `Untick ${ticked.size > 1 ? `all ${ticked.size}` : "it"}`;
    onChange?.({ name: search.value.trim(), ticked: [...ticked] });
  }

  const tick = (record) => h("input", {
    type: "checkbox", ariaLabel: `Select ${nameOf(record)}`, checked: ticked.has(record.id),
    onchange({ target }) {
      target.checked ? ticked.add(record.id) : ticked.delete(record.id);
      keep();
    },
  });

  /** Reads every row that is shown, so that none goes stale. */
  async function refresh() {
    const [turn, name] = [++latest, search.value.trim()];
    keep();
    const page = await newest(area, { ...filter, ...(name && { name }) }, wanted);
    const unseen = [...ticked].filter((id) => !page.data.some((record) => record.id === id));
    const [existing] = await Promise.all([getForIds("ui/existing", unseen), prepare?.(page.data)]);
    if (turn !== latest || signal.aborted) return true;
    for (const id of unseen.filter((id) => !existing.flat().includes(id))) ticked.delete(id);
    records = page.data;
    rows.update(records.map((record) => [record.id, [h("span.ticked", tick(record), h("span", link(record), detail && h("small", detail(record)))), ...cells(record)]]));
    for (const [id, row] of rows.byKey) row.querySelector("input").checked = ticked.has(id);
    [rows.element.hidden, noMatch.hidden, more.hidden] = [!records.length, records.length > 0, !page.has_more];
    card.hidden = !(nothing.hidden = Boolean(records.length || name));
    keep();
    return true;
  }

  async function deleteAll(doomed) {
    const what = doomed.length === 1 ? `“${nameOf(doomed[0])}”` : `${doomed.length} ${area}`;
    if (!confirm(`Delete ${what}? This cannot be undone.`)) return;
    const refusals = [];
    for (const record of doomed) {
      await remove(record.id).then(() => ticked.delete(record.id), (error) => error.status !== 404 && refusals.push(error.message));
    }
    await refresh();
    if (refusals.length) throw new Error(`${refusals.length} could not be deleted: ${refusals[0]}`);
  }

  return { element: h(`div.listing.${area}`, card, nothing), search, untick, erase, refresh, deleteAll };
}

/** The newest `count` records of a list, over as many pages as that takes. */
export async function newest(area, filter, count) {
  const found = { data: [], has_more: true };
  while (found.has_more && found.data.length < count) {
    const after = found.data.length ? { after: found.data.at(-1).id } : {};
    const page = await get(`v1/${area}?${new URLSearchParams({ ...filter, ...after, limit: Math.min(count - found.data.length, LARGEST_PAGE) })}`);
    found.data.push(...page.data);
    found.has_more = page.has_more;
  }
  return found;
}
