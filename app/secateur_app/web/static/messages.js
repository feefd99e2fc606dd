// The service words its messages for programs. These are the same in the terms of the pages.

import { UPLOADS } from "./upload-options.js";

const OPTIONS = { ...UPLOADS.dataset.options, ...UPLOADS.model.options };

const labelled = (whole, name, value) => (Object.hasOwn(OPTIONS, name) ? `“${OPTIONS[name][0]}”${value ? ` set to ${value}` : ""}` : whole);
const step = (index, type) => `step ${Number(index) + 1}${type ? ` (${type})` : ""}`;

const REWORDINGS = [
  [/there is no (job|model|dataset) '\w+'/g, (_, kind) => `that ${kind} has been deleted, or belongs to another project`],
  [/; (GET|POST|DELETE) \/v1\/[^;]*/g, () => ""],
  [/^(model|dataset): (.*); give (one|some) as `\1`/g, (_, kind, reason) => `${reason}; upload or choose a ${kind}`],
  [/steps\[(\d+)\]\.(\w+)(\.?)/g, (_, index, type, more) => step(index, type) + (more && ", ")],
  [/steps\[(\d+)\]/g, (_, index) => step(index)],
  [/\bload (it|the model|the dataset) with/g, (_, what) => `upload ${what} again with`],
  [/`(\w+)`/g, (whole, name) => labelled(whole, name)],
  [/(?<= )(\w+)=["']?(\w+(?:\.\d+)?)["']?/g, labelled],
  [/\bjob_[0-9a-f]{26}( still needs)?/g, (_, needs) => (needs ? "an unfinished job still needs" : "the job")],
];

export const reworded = (text) => REWORDINGS.reduce((sofar, [pattern, words]) => sofar.replace(pattern, words), text);
