// Building pages. Strings only ever become text nodes, so no name can be taken for markup.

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

export const badge = (status) => h(`span.badge.${status}`, status);

export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

export const section = (title, ...children) => h("section", h("h2", title), children);

export const notes = (lines) => lines?.length > 0 && h("ul.notes", lines.map((line) => h("li", withCode(sentence(line)))));

export const failure = (detail, ...advice) => h("div.failure", { role: "alert" }, h("strong", withCode(sentence(detail))), advice.length > 0 && h("p", advice));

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
  Object.assign(document.getElementById("alert"), { hidden: !message, textContent: sentence(message ?? "") });
}

const withCode = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));

// A message that opens with a field's name keeps its spelling.
const sentence = (text) => text.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
