// Choosing among the models or the datasets that the service has already.

import { get } from "./api.js";
import { h, patch, showAlert } from "./dom.js";
import { givenOptions } from "./understood.js";
import { nameOf, when } from "./words.js";

/** A choice counts only once "Use" is pressed, since arrow keys change a closed menu's value. */
export function earlierForm(kind, onChoose) {
  const search = h("input", { type: "search", placeholder: "Search", ariaLabel: `Search the ${kind}s`, oninput: () => refresh() });
  const menu = h("select", { id: `earlier-${kind}`, onfocus: () => refresh() });
  const onsubmit = (event) => {
    event.preventDefault();
    if (menu.value) onChoose(menu.value);
  };
  const element = h("form.field.earlier", { onsubmit, hidden: true },
    h("label", { htmlFor: menu.id }, `Or a ${kind} that is here already`),
    h("div", search, menu, h("button", { ariaLabel: `Use this ${kind}` }, "Use")),
  );

  async function refresh() {
    const name = search.value.trim();
    const page = await get(`v1/${kind}s?${new URLSearchParams(name ? { name } : {})}`).catch((error) => showAlert(error.message));
    if (!page || name !== search.value.trim()) return;
    const usable = page.data.filter((asset) => asset.status !== "invalid");
    const chosen = menu.value;
    patch(menu,
      !(name && usable.length) && h("option", { value: "" }, name ? "No name matches" : "Choose…"),
      usable.map((asset) => h("option", { value: asset.id }, [nameOf(asset), ...givenOptions(asset), when(asset.created_at)].join(" · "))),
      page.has_more && h("option", { disabled: true }, "Search to find older ones"),
    );
    if (usable.some((asset) => asset.id === chosen)) menu.value = chosen;
    element.hidden = !(name || usable.length || page.has_more);
  }

  return { element, refresh };
}
