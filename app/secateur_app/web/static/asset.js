// The page of a model or a dataset.

import { find, get, poll } from "./api.js";
import { failure, h, heading, section } from "./dom.js";
import { deleteButton, filesCard } from "./files.js";
import { understood } from "./understood.js";
import { count, gist, kindOf, link, mention, nameOf } from "./words.js";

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
    heading(nameOf(asset), asset.status, use, deleteButton(asset, "Its files go with it.")),
    h("p.plain", h("code", asset.id)),
    asset.error && failure(asset.error.detail, h("a", { href: "#/" }, "Upload it again"), " with the file or its options corrected."),
    asset.status === "checking" && h("section.card", "A worker is reading it. If this takes long, check that one is running."),
    asset.status === "ready" && h("section.card", await understood(asset)),
    asset.lineage && section("Lineage", h("ol.card.lineage", await ancestry(asset))),
    Object.keys(asset.files).length > 0 && section("Files", filesCard(asset)),
  ];
}

/** From the first upload down to this one, with the job between each two. */
async function ancestry(asset) {
  const { lineage, card } = asset;
  const own = h("li", link(asset), card && h("span.plain", `${count(asset.params)} parameters, ${count(asset.macs)} MACs`));
  if (!lineage) return [own];
  const [job, parent] = await Promise.all([find(lineage.job), find(lineage[kindOf(asset.id)])]);
  const step = h("li.by", job ? ["job ", mention(lineage.job, job), h("span", lineage.step === null ? gist(job) : "a checkpoint")] : "a job that has been deleted");
  return [...(parent ? await ancestry(parent) : [h("li.plain", `A ${kindOf(asset.id)} that has been deleted`)]), step, own];
}
