// The page of a model or a dataset.

import { find, get, poll } from "./api.js";
import { failure, h, heading, section } from "./dom.js";
import { evidence } from "./evidence.js";
import { deleteButton, filesCard, renameButton } from "./files.js";
import { understood } from "./understood.js";
import { gist, loadVerdicts } from "./verdicts.js";
import { count, kindOf, link, nameOf } from "./words.js";

export async function assetPage({ show, signal, area, id }) {
  let status;
  await poll(signal, async () => {
    const asset = await get(`v1/${area}/${id}`);
    if (status !== (status = asset.status)) show(nameOf(asset), await describe(asset));
    return status === "checking";
  });
}

async function describe(asset) {
  const kind = kindOf(asset.id);
  const use = !asset.error && h("a.button.primary", { href: `#/?${kind}=${asset.id}` }, "Use in a job");
  return [
    heading(nameOf(asset), asset.status, use, renameButton(asset), deleteButton(asset, "Its files go with it.")),
    h("p.plain", h("code", asset.id)),
    asset.error && failure(asset.error.detail, h("a", { href: `#/?upload=${kind}` }, "Upload it again"), " with the file or its options corrected."),
    asset.status === "checking" && h("section.card", "A worker is reading it. If this takes long, check that one is running."),
    asset.status === "ready" && h("section.card", await understood(asset), await evidence(asset)),
    asset.lineage && section("Lineage", h("ol.card.lineage", await ancestry(asset))),
    Object.keys(asset.files).length > 0 && section("Files", filesCard(asset)),
  ];
}

/** From the first upload down to this one, with the job between each two, whatever has been deleted. */
async function ancestry(asset) {
  const steps = await get(`ui/lineage/${asset.id}`);
  const records = await Promise.all(steps.map(find));
  await loadVerdicts(records);
  return steps.map((id, index) => {
    const [record, made] = [records[index], records[index + 1]];
    if (!id) return h("li.by", "jobs that have been deleted");
    if (kindOf(id) === "job") return h("li.by", record ? ["job ", link(record), made?.lineage.step == null && h("span", gist(record))] : "a job that has been deleted");
    if (!record) return h("li.plain", `A ${kindOf(id)} that has been deleted`);
    return h("li", link(record), record.card && h("span.plain", `${count(record.params)} parameters, ${count(record.macs)} MACs`));
  });
}
