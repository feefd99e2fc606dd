// What the job that made a model measured of it, wherever that model is offered.

import { get } from "./api.js";
import { h } from "./dom.js";
import { gist, loadVerdicts } from "./verdicts.js";

export async function evidence({ id, card, lineage }) {
  if (!card || !lineage) return null;
  const [exists] = await get(`ui/existing?id=${lineage.job}`);
  const line = (...words) => h("p.evidence", words);
  if (!exists) return line("The job that made it has been deleted, and its scores with it.");
  if (lineage.step === null) {
    const job = await get(`v1/jobs/${lineage.job}`);
    await loadVerdicts([job]);
    return line(gist(job));
  }
  const search = (await get(`ui/searches/${lineage.job}`)).find(({ step }) => step === lineage.step);
  const trial = search?.rows.find(({ model }) => model === id);
  if (!trial) return line("It was saved on the way, and has not been scored.");
  return line(
    trial.warning && h("span.badge.warned", trial.warning),
    `${trial.chosen ? "The search’s choice" : "A candidate that the search did not choose"} (${trial.recipe}): `,
    `${trial.words.speedup} as fast, for a drop of ${trial.words.drop} on ${search.samples}.`,
  );
}
