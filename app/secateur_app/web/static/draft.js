// What has been entered under "New job". It lasts as long as the tab, through Back and reloads.

const KEY = "secateur.draft";

export const draft = {
  read: () => JSON.parse(sessionStorage.getItem(KEY)) ?? {},
  update: (values) => sessionStorage.setItem(KEY, JSON.stringify({ ...draft.read(), ...values })),
  clear() {
    const { project } = draft.read();
    sessionStorage.setItem(KEY, JSON.stringify({ project }));
    for (const upload of Object.values(draft.uploads)) upload.cancel();
    [draft.files, draft.uploads] = [{}, {}];
  },
  /** A draft is for one project's eyes, however its key was given up. */
  belongTo(project) {
    if (draft.read().project !== project) draft.clear();
    draft.update({ project });
  },
  /** The chosen file of each kind. No storage can hold one, so only its name survives a reload. */
  files: {},
  /** The upload of each kind that is under way. It goes on while other pages are shown. */
  uploads: {},
};

const isTicked = (control) => ["checkbox", "radio"].includes(control.type);

/** Gives the named controls under `root` their values from the draft, and records every change. */
export function remember(root) {
  const controls = [...root.querySelectorAll("[name]")];
  const saved = draft.read();
  for (const control of controls.filter(({ name }) => name in saved)) {
    const value = saved[control.name];
    if (isTicked(control)) control.checked = [value].flat().includes(control.value);
    else control.value = value;
    if (value.length) control.closest("details")?.setAttribute("open", ""); // nothing is sent unseen
  }
  root.addEventListener("input", ({ target }) => {
    if (!target.name) return;
    const ticked = controls.filter(({ name, checked }) => name === target.name && checked);
    draft.update({ [target.name]: isTicked(target) ? ticked.map(({ value }) => value) : target.value });
  });
  return root;
}
