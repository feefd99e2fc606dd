// Shows the page that the address's fragment names, or first asks for a key.

import { get, key } from "./api.js";
import { assetPage } from "./asset.js";
import { comparePage } from "./compare.js";
import { empty, failure, field, fill, h, showAlert } from "./dom.js";
import { draft } from "./draft.js";
import { jobPage } from "./job.js";
import { assetsPage, jobsPage } from "./lists.js";
import { newJobPage } from "./new-job.js";

const LISTS = { "": newJobPage, jobs: jobsPage, models: assetsPage, datasets: assetsPage, compare: comparePage };
const RECORDS = { jobs: jobPage, models: assetPage, datasets: assetPage };

const main = document.querySelector("main");
const signOut = document.getElementById("sign-out");
const project = document.getElementById("project");
let visit;

async function route() {
  const first = !visit;
  visit?.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [path, query] = location.hash.slice(2).split("?");
  const [area, id] = path.split("/");
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.getAttribute("href") === `#/${area.replace("compare", "jobs")}` ? "page" : null;
  showAlert();

  // A page calls this once, and may then go on updating its parts.
  const show = (title, ...children) => {
    if (signal.aborted) return;
    document.title = `${title} · Secateur`;
    fill(main, children);
    scrollTo(0, 0);
    if (!first) main.focus({ preventScroll: true });
  };
  try {
    const access = await get("ui/access");
    fill(project, access.project && ["Project ", h("bdi", access.project)]);
    signOut.hidden = !(access.project && key.get());
    if (!access.project) return signIn(show, access.detail);
    draft.belongTo(access.project);
    const page = (id ? RECORDS : LISTS)[area];
    if (!page) return show("Not found", empty("There is no such page.", "Start a job", "#/"));
    await page({ show, signal, area, id, query: new URLSearchParams(query) });
  } catch (error) {
    const next = error.status === 404 ? h("a", { href: `#/${area in RECORDS ? area : "jobs"}` }, "Back to the list") : h("button", { onclick: route }, "Try again");
    show("Error", failure(error.status === 404 ? "This is not here. It may have been deleted, or belong to another project." : error.message, next));
  }
}

function signIn(show, refusal) {
  const secret = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    key.set(secret.value.trim());
    route();
  };
  const reason = !refusal.includes("Bearer") && failure(refusal);
  key.set(null);
  show("Sign in", h("form.card.sign-in", { onsubmit },
    h("h1", "Sign in"),
    reason,
    field("API key", secret, ["Whoever runs the service makes one with ", h("code", "secateur keys create"), ". It stays in this tab."]),
    h("button.primary", "Continue"),
  ));
  secret.focus();
}

signOut.onclick = () => {
  draft.clear();
  key.set(null);
  route();
};
addEventListener("hashchange", route);
addEventListener("unauthorized", route);
route();
