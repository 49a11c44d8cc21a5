// Elements are built, never parsed, so a user's text can only ever be text.

export function el(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.className = classes.join(" ").trim();
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(key.slice(2), value);
    else if (present(value)) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(present));
  return element;
}

const present = (value) => value !== null && value !== undefined && value !== false;

// A part of a page that is redrawn only when its data changes, so that polling keeps selections and focus.
export function region(draw) {
  const element = el("div.stack", {});
  let drawn;
  element.show = (...data) => {
    if (drawn !== (drawn = JSON.stringify(data))) fill(element, draw(...data));
  };
  return element;
}

const TONES = { succeeded: "good", done: "good", running: "busy", partial: "warn", failed: "bad" };

export const tone = (state) => TONES[state] ?? "";
export const pill = (text, color = tone(text)) => el(`span.pill.${color}`, {}, text);
export const chip = (text) => el("span.chip", {}, text);
export const soft = (...text) => el("span.soft", {}, text);
export const code = (text) => el("code", {}, text);
export const row = (...items) => el("div.row", {}, items);
export const labels = (pairs) => Object.entries(pairs).map(([key, value]) => chip(`${key}=${value}`));
export const jobLink = (id) => el("a", { href: `#/jobs/${encodeURIComponent(id)}` }, code(id));
export const empty = (title, ...text) => el("div.empty", {}, el("h2", {}, title), el("p", {}, text));

export function heading(title, subtitle, ...actions) {
  return el("div.heading", {}, el("div", {}, el("h1", {}, title), el("p", {}, subtitle)), row(actions));
}

export function card(title, body, aside) {
  return el("section.card", {}, title && el("div.heading", {}, el("h2", {}, title), aside), body);
}

export function notice(color, problem) {
  return el(`div.notice.${color}`, {}, el("p", {}, problem.message), problem.code && code(problem.code));
}

export function table(columns, rows) {
  const head = el("tr", {}, columns.map((column) => el("th", {}, column)));
  const body = rows.map((cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell))));
  return el("div.scrolls", {}, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}
