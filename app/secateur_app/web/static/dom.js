// Building pages. Strings only ever become text nodes, so no name can be taken for markup.

import { reworded } from "./messages.js";

/** `h("a.button", { href }, "Text")`. The properties may be left out; so may any child, as false or null. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Like `fill`, but a child that would not change stays, and with it the focus or a click that has begun. */
export function patch(element, ...children) {
  const fresh = [...fill(document.createDocumentFragment(), children).childNodes];
  const old = [...element.childNodes];
  for (const [index, node] of fresh.entries()) {
    if (!old[index]) element.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  }
  for (const node of old.slice(fresh.length)) node.remove();
  return element;
}

export const badge = (status) => h(`span.badge.${status}`, status);

export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

export const section = (title, ...children) => h("section", h("h2", title), children);

export const notes = (lines) => lines?.length > 0 && h("ul.notes", lines.map((line) => h("li", prose(line))));

export const failure = (detail, ...advice) => h("div.failure", { role: "alert" }, h("strong", prose(detail)), advice.length > 0 && h("p", advice.map((part) => (typeof part === "string" ? prose(part) : part))));

export const empty = (text, label, href) => h("div.card.empty", h("p", text), h("a.button.primary", { href }, label));

export const heading = (title, status, ...actions) =>
  h("header.heading", h("div", h("h1", h("bdi", title)), status && badge(status)), h("div.actions", actions));

export const facts = (pairs) =>
  h("dl.facts", Object.entries(pairs).map(([name, value]) => value && h("div", h("dt", name), h("dd", value))));

/** A heading is "Text", or "Text|classes" for the cells of its column. */
export function table(headings, rows) {
  const columns = headings.map((text) => text.split("|"));
  const cell = (tag, index, content) => h(tag, { className: columns[index][1] ?? "" }, content);
  return h("div.scroll", { tabIndex: 0 }, h("table",
    h("thead", h("tr", columns.map(([text], index) => cell("th", index, text)))),
    h("tbody", rows.map((row) => h("tr", row.map((content, index) => cell("td", index, content))))),
  ));
}

/** A table whose `update` takes a key and the cells for each row, and touches only what has changed. Cells of null leave a row as it is. */
export function liveTable(headings) {
  const [element, byKey] = [table(headings, []), new Map()];
  const body = element.querySelector("tbody");
  const blankRow = () => table(headings, [headings.map(() => null)]).querySelector("tbody tr");

  function update(rows) {
    const keys = new Set(rows.map(([key]) => key));
    for (const [key, row] of byKey) if (!keys.has(key) && byKey.delete(key)) row.remove();
    for (const [index, [key, cells]] of rows.entries()) {
      if (!byKey.has(key)) byKey.set(key, blankRow());
      const row = byKey.get(key);
      cells?.forEach((content, column) => patch(row.cells[column], content));
      if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
    }
  }

  return { element, byKey, update };
}

/** "?a=1", or nothing. Empty values are left out. */
export function asQuery(values) {
  const query = String(new URLSearchParams(Object.entries(values).filter(([, value]) => value)));
  return query && `?${query}`;
}

/** Rewrites the address's query, with no new entry in the history. */
export function keepInAddress(values) {
  const hash = `${location.hash.split("?")[0] || "#/"}${asQuery(values)}`;
  if (hash !== (location.hash || "#/")) history.replaceState(null, "", hash);
}

/** A button that cannot be pressed twice at once. What its action throws becomes the page's alert. */
export function button(label, action, classes = "") {
  const element = h(`button${classes}`, { type: "button" }, label);
  element.onclick = async () => {
    if (element.ariaBusy) return;
    element.ariaBusy = "true"; // a disabled button would lose the focus
    showAlert();
    try {
      await action();
    } catch (error) {
      showAlert(error.message);
    }
    element.ariaBusy = null;
  };
  return element;
}

export function showAlert(message) {
  fill(Object.assign(document.getElementById("alert"), { hidden: !message }), prose(message ?? ""));
}

/** Shows the present page afresh. */
export const reshow = () => dispatchEvent(new HashChangeEvent("hashchange"));

export const withCode = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));

/** A message of the service's, as the pages word it. */
export const prose = (text) => withCode(sentence(text));

// A message that opens with a field's name keeps its spelling.
const sentence = (text) => reworded(text).replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
