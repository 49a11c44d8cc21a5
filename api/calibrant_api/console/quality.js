// A quality report's figures, and the tiles that show them.
import { card, code, el, jobLink, pill, row, soft, table } from "./dom.js";
import { count } from "./format.js";

export const METRIC_TITLES = new Map([
  ["classification", "top-1"],
  ["detection", "mAP"],
  ["segmentation", "mean IoU"],
  ["embedding", "cosine similarity"],
  ["tokens", "top-1 by token"],
  ["ctc", "character accuracy"],
  ["ranking", "NDCG@10"],
  ["perplexity", "perplexity ratio"],
  ["transcription", "word accuracy"],
  ["agreement", "top-1 agreement"],
]);
const metricTitle = (type) => METRIC_TITLES.get(type) ?? type;
const truth = (against) => ({ labels: "on labels", baseline: "against the baseline" })[against] ?? "against the float model";

// The task's own come first. Two figures can be compared if they have one `key`.
export function figures(report) {
  if (!report?.measured) return [];
  const { metrics = [], intervals = {}, outputs = {}, limits } = report;
  const onLabels = (value, ofFloat, type, output) => {
    const given = [...(limits?.others?.metrics ?? []), ...(limits?.drops ?? [])];
    const most = given.find((each) => each.type === type && (each.output ?? output) === output)?.max_drop;
    const drop = value === ofFloat ? "no drop" : `${value > ofFloat ? "a gain" : "a drop"} of ${Math.abs(ofFloat - value).toFixed(2)} points`;
    return `${drop} from the float model's ${ofFloat.toFixed(2)}%${Number.isFinite(most) ? `, where it may drop ${most}` : ""}`;
  };
  const [scored, { float_accuracy } = {}] = Object.entries(outputs).find(([, each]) => each.accuracy === report.accuracy) ?? [];
  const plain = (name, title, unit, note) => ({ key: title, title, value: report[name], unit, interval: intervals[name], note });
  return [
    ...metrics.map(({ type, output, value, interval, against, float_value }) => {
      const note = against === "labels" ? onLabels(value, float_value, type, output) : truth(against);
      const title = metricTitle(type);
      return { key: `${title} of ${output}, ${truth(against)}`, title, value, unit: "%", interval, note, digits: 2 };
    }),
    plain("accuracy", "accuracy", "%", Number.isFinite(float_accuracy) ? onLabels(report.accuracy, float_accuracy, "accuracy", scored) : "on the labels"),
    plain("sqnr_db", "signal to noise", " dB"),
    plain("agreement", "top-1 agreement", "%", "with the float model"),
  ]
    .filter(({ value }) => Number.isFinite(value))
    .map((figure) => ({ digits: 1, ...figure, shown: `${figure.value.toFixed(figure.digits ?? 1)}${figure.unit}` }));
}

const tile = (title, value, note, color = "") =>
  el(`div.card.tile.${color}`, {}, el("span", {}, title), el("b", {}, value), el("span", {}, note));

export function drawQuality({ quality, quality_by_precision }) {
  const reports = Object.values(quality_by_precision ?? {});
  return (reports.length ? reports : [quality]).map((report) => el("div.tiles", {}, tiles(report)));
}

// The gate has a tile of its own, since any of the figures may be the one that missed it.
function tiles(report) {
  const precision = report.precision.toUpperCase();
  const layers = `${count(report.quantized_layers)} of ${count(report.layers)}`;
  const quantized = report.quantized_layers > 0 && tile(`Layers in ${precision}`, layers, report.method);
  if (!report.measured) return [tile(`${precision} quality`, "Not measured", report.reason), quantized];
  const [verdict, color] = report.passed === false ? ["Missed", "bad"] : ["Met", "good"];
  return [
    figures(report).map(({ title, shown, interval, note, digits }) => {
      const span = interval && `95%: ${interval.map((end) => end.toFixed(digits)).join(" to ")}`;
      return tile(`${precision} ${title}`, shown, [note, span].filter(Boolean).join("; "));
    }),
    quantized,
    tile(`${precision} quality gate`, verdict, sampling(report), color),
  ];
}

function sampling({ samples, held_out, chosen_on_same_samples }) {
  const guided = chosen_on_same_samples ? "; they also guided the search" : "";
  return `${count(samples)} samples, ${held_out ? "held out" : "not held out"}${guided}`;
}

export function drawBaseline({ baseline }) {
  if (!baseline?.job) return null;
  const verdict = (passed) => (passed ? pill("holds up", "good") : pill("falls short", "bad"));
  const rows = baseline.figures.map((each) => [
    row(el("span.name", {}, metricTitle(each.type)), soft(`of ${each.output}, ${truth(each.against)}`)),
    `${each.baseline_value.toFixed(2)}%`,
    `${each.value.toFixed(2)}%`,
    code(each.graph),
    verdict(each.passed),
  ]);
  const body = rows.length > 0 && table(["Figure", "Baseline", "This job", "Graph", ""], rows);
  const aside = row(jobLink(baseline.job), soft(`on ${count(baseline.samples)} samples`), verdict(baseline.passed));
  return card(`Against ${baseline.alias}`, body, aside);
}
