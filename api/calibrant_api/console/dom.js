// Elements are built, never parsed, so a user's text can only ever be text.
import { date } from "./format.js";

export const el = (...parts) => create("http://www.w3.org/1999/xhtml", ...parts);
export const svg = (...parts) => create("http://www.w3.org/2000/svg", ...parts);

function create(namespace, tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElementNS(namespace, name);
  element.classList.add(...classes.filter(Boolean));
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

// A part of a page that is redrawn only when its data changes, so that polling keeps selections.
export function region(draw) {
  const element = el("div.stack", {});
  let drawn;
  element.show = (...data) => {
    if (drawn !== (drawn = JSON.stringify(data))) keepingFocus(element, () => fill(element, draw(...data)));
  };
  return element;
}

// The focus goes to the control that reads the same, in the row that begins the same.
function keepingFocus(parent, redraw) {
  const focused = document.activeElement;
  const key = (control) => [control.ariaLabel ?? control.textContent, control.href, control.closest("tr")?.querySelector("code, .pill")?.textContent].join();
  const alike = () => [...parent.querySelectorAll(focused.localName)].filter((each) => key(each) === wanted);
  const wanted = parent.contains(focused) && key(focused);
  const place = wanted ? alike().indexOf(focused) : -1;
  redraw();
  if (wanted) alike()[place]?.focus({ preventScroll: true });
}

const TONES = { succeeded: "good", done: "good", running: "busy", partial: "warn", failed: "bad" };

export const tone = (state) => TONES[state] ?? "";
export const pill = (text, color = tone(text)) => el(`span.pill.${color}`, {}, text);
export const chip = (text) => el("span.chip", {}, text);
export const soft = (...text) => el("span.soft", {}, text);
export const when = (time) => el("time", { datetime: time }, date(time));
export const code = (text) => el("code", {}, text);
export const row = (...items) => el("div.row", {}, items);
export const lines = (...items) => el("div.lines", {}, items);
export const button = (text, onclick, classes = "") => el(`button${classes}`, { type: "button", onclick }, text);
export const address = (page, query) => `#/${page}?${new URLSearchParams(query)}`;
export const modelAddress = (name) => `#/models/${encodeURIComponent(name)}`;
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

export function labels(pairs) {
  return Object.entries(pairs).map(([key, value]) =>
    el("a.chip", { href: address("jobs", { q: `${key}=${JSON.stringify(value)}` }) }, `${key}=${value}`),
  );
}

// The outcome of an action stays at the foot of the window until it is dismissed, or another follows.
export function announce(color, problem, warnings = []) {
  const [outcomes, shown] = [document.querySelector("#outcomes"), notice(color, problem)];
  shown.append(button("Dismiss", () => fill(outcomes), ".small"));
  fill(outcomes, warnings.map((warning) => notice("warn", warning)), shown);
}

export function field(label, control, ...below) {
  return el("div.field", {}, el("label", { for: control.id }, label), control, below);
}

// On a phone the head is hidden, and each cell shows its column's name.
export function table(columns, rows) {
  const head = el("tr", {}, columns.map((column) => el("th", {}, column)));
  const body = rows.map((cells) => el("tr", {}, cells.map((cell, n) => el("td", { "data-column": columns[n] }, cell))));
  return el("div.scrolls", {}, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}
