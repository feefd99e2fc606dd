// Calls to the service. Addresses are relative, so the pages work under a proxy's prefix too.

import { h, showAlert } from "./dom.js";
import { pathOf } from "./words.js";

const KEY = "secateur.key";
const IDS_AT_ONCE = 50;
const NO_ANSWER = "The service does not answer. Check the network, and that `secateur serve` is still running.";

export const UNFINISHED = ["queued", "running", "checking"];

// For this tab only, and never a cookie: no other site can make the browser send it.
export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => (value ? sessionStorage.setItem(KEY, value) : sessionStorage.removeItem(KEY)),
};

const credentials = () => (key.get() ? { Authorization: `Bearer ${encodeURIComponent(key.get())}` } : {});

function problem(status, text) {
  if (status === 401) dispatchEvent(new Event("unauthorized"));
  let detail = status ? `The service answered with status ${status}.` : NO_ANSWER;
  try {
    detail = JSON.parse(text).detail ?? detail;
  } catch {} // from a proxy
  return Object.assign(new Error(detail), { status });
}

async function request(path, options = {}) {
  const headers = { ...credentials(), ...options.headers };
  const response = await fetch(path, { ...options, headers }).catch(() => Promise.reject(problem(0)));
  if (!response.ok) throw problem(response.status, await response.text());
  return response;
}

export const get = async (path) => (await request(path)).json();
export const read = (id) => get(`v1/${pathOf(id)}`);
export const remove = (id) => request(`v1/${pathOf(id)}`, { method: "DELETE" });

/** Null for a record that has been deleted, or for no id. */
export const find = async (id) => (id ? read(id).catch((error) => (error.status === 404 ? null : Promise.reject(error))) : null);

async function send(method, path, body) {
  const headers = { "Content-Type": "application/json" };
  return (await request(path, { method, headers, body: JSON.stringify(body) })).json();
}

export const post = (path, body = {}) => send("POST", path, body);
export const rename = (id, name) => send("PATCH", `v1/${pathOf(id)}`, { name });

/** Gives the answers to `path?id=…&id=…`, over as many calls as the ids take. */
export function getForIds(path, ids) {
  const batches = Array.from({ length: Math.ceil(ids.length / IDS_AT_ONCE) }, (_, n) => ids.slice(n * IDS_AT_ONCE, (n + 1) * IDS_AT_ONCE));
  return Promise.all(batches.map((batch) => get(`${path}?${new URLSearchParams(batch.map((id) => ["id", id]))}`)));
}

/** Adds to `known` the entries of a list that follow its last one, and gives those. */
export async function catchUp(path, known) {
  const start = known.length;
  for (let more = true; more; ) {
    const page = await get(known.length ? `${path}?after=${known.at(-1).id}` : path);
    known.push(...page.data);
    more = page.has_more;
  }
  return known.slice(start);
}

/** By XMLHttpRequest, since `fetch` cannot tell how much it has sent. */
export function upload(path, file, options, { onProgress, signal }) {
  const form = new FormData();
  form.append("options", JSON.stringify(options));
  form.append("file", file);
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open("POST", path);
    for (const header of Object.entries(credentials())) call.setRequestHeader(...header);
    call.upload.onprogress = (event) => onProgress(event.loaded, event.total);
    call.onloadend = () => (call.status === 202 ? resolve(JSON.parse(call.responseText)) : reject(problem(call.status, call.responseText)));
    signal.onabort = () => call.abort();
    call.send(form);
  });
}

/** An address that works with no header. A link cannot carry a key, so with one the file is fetched first. */
async function address(path) {
  const response = await request(path); // a link that fails would say nothing
  if (!key.get()) return response.body.cancel().then(() => path);
  const url = URL.createObjectURL(await response.blob().catch(() => Promise.reject(new Error("The connection broke off. Try again."))));
  setTimeout(() => URL.revokeObjectURL(url), 600_000);
  return url;
}

export async function download(path, name) {
  const href = await address(path).catch((error) => Promise.reject(new Error(`${name} was not saved: ${error.message}`)));
  h("a", { href, download: name }).click();
}

export const openTab = async (path) => h("a", { href: await address(path), target: "_blank" }).click();

/** Calls `look` each second while it gives true and the page is open, through outages too. */
export async function poll(signal, look) {
  for (let more = true, down = false; more && !signal.aborted; ) {
    try {
      more = await look();
      if (down) showAlert();
      down = false;
    } catch (error) {
      if (error.status !== 0 && !(error.status >= 500)) throw error;
      showAlert(`${error.message} Trying again…`);
      down = true;
    }
    if (more) await new Promise((resolve) => setTimeout(resolve, document.hidden ? 5000 : 1000));
  }
}
