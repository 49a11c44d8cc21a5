// One figure over a model's versions. Across, positions are shares of the width, so text keeps its size.
import { card, el, region, svg } from "./dom.js";
import { date } from "./format.js";
import { figures } from "./quality.js";

const [MARGIN, LANE, PLOT, FOOT] = [14, 16, 160, 28];
const LONGEST_LABEL = 18; // What half of a phone's width holds.

export function qualityChart() {
  let chosen;
  return region((versions) => {
    const points = versions.toReversed().map((version) => ({ version, figures: figures(version.quality) }));
    const keys = [...new Set(points.toReversed().flatMap((point) => point.figures.map((figure) => figure.key)))];
    if (!keys.length) return null;
    const plot = region((key) => drawPlot(points, key));
    const options = keys.map((key) => el("option", { value: key, selected: key === chosen }, key));
    const choice = el("select", { "aria-label": "Figure", onchange: () => plot.show((chosen = choice.value)) }, options);
    plot.show(choice.value);
    return card("Quality over versions", plot, choice);
  });
}

function drawPlot(all, key) {
  const points = all
    .map(({ version, figures }, n) => ({ ...version, x: (100 * (n + 0.5)) / all.length, ...figures.find((each) => each.key === key) }))
    .filter((point) => point.key);
  const { ticks, digits } = roundTicks(points.flatMap((point) => [point.value, ...(point.interval ?? [])]), points[0].unit);
  // Each alias has a lane of its own above the plot, so that no two can overprint at any width.
  const lanes = points.flatMap((point) => point.aliases);
  const bottom = MARGIN + LANE * lanes.length + PLOT;
  const laneOf = (alias) => MARGIN + LANE * lanes.indexOf(alias);
  const shortened = (alias) => (alias.length > LONGEST_LABEL ? `${alias.slice(0, LONGEST_LABEL - 1)}…` : alias);
  const y = (value) => bottom - (PLOT * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);
  const line = (kind, x1, from, x2, to) => svg(`line.${kind}`, { x1: `${x1}%`, y1: y(from), x2: `${x2}%`, y2: y(to) });
  const text = (kind, x, top, words) => svg(`text.${kind}`, { x, y: top }, words);
  const drawPoint = ({ x, value, interval, job, shown, aliases, withdrawn, submitted_at }) =>
    svg(
      `a.${withdrawn ? "withdrawn" : ""}`,
      { href: `#/jobs/${encodeURIComponent(job)}` },
      svg("title", {}, `${shown} · ${job} · ${date(submitted_at)}${withdrawn ? " · withdrawn" : ""}`),
      aliases.length > 0 && svg("line.leader", { x1: `${x}%`, y1: laneOf(aliases[0]) + 3, x2: `${x}%`, y2: y(value) }),
      interval && line("interval", x, interval[0], x, interval[1]),
      svg("circle", { cx: `${x}%`, cy: y(value), r: aliases.length ? 6 : 4 }),
    );
  const chart = svg(
    "svg",
    { role: "img", "aria-label": `${key}, oldest version first`, width: "100%", height: bottom + FOOT },
    ticks.map((tick) => [line("grid", 0, tick, 100, tick), text("end", -8, y(tick) + 4, `${tick.toFixed(digits)}${points[0].unit}`)]),
    points.slice(1).map((point, n) => line("trend", points[n].x, points[n].value, point.x, point.value)),
    points.map(drawPoint),
    points.map(({ x, aliases }) => aliases.map((alias) => text(`alias.${x > 50 ? "end" : "start"}`, `${x}%`, laneOf(alias), shortened(alias)))),
    text("start", 0, bottom + FOOT - 6, "older"),
    text("end", "100%", bottom + FOOT - 6, "newer"),
  );
  return el("div.chart", {}, chart);
}

function roundTicks(values, unit) {
  const high = Math.max(...values);
  const low = Math.min(...values, high - (unit === "%" ? 0.1 : 1));
  const power = Math.floor(Math.log10((high - low) / 4));
  const step = [1, 2, 5, 10].map((factor) => factor * 10 ** power).find((each) => 4 * each >= high - low);
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  return { ticks: Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step), digits: step < 1 ? -Math.floor(Math.log10(step)) : 0 };
}
