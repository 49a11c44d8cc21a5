// What a manifest says.
import { filePath } from "./api.js";
import { card, code, el, pill, row, soft, table } from "./dom.js";
import { count, size } from "./format.js";

const tile = (title, value, note, color = "") =>
  el(`div.card.tile.${color}`, {}, el("span", {}, title), el("b", {}, value), el("span", {}, note));

export function drawQuality({ quality, quality_by_precision }) {
  const reports = Object.values(quality_by_precision ?? {});
  return (reports.length ? reports : [quality]).map((report) => el("div.tiles", {}, tiles(report)));
}

function tiles(report) {
  const precision = report.precision.toUpperCase();
  const layers = `${count(report.quantized_layers)} of ${count(report.layers)}`;
  const quantized = report.quantized_layers > 0 && tile(`Layers in ${precision}`, layers, report.method);
  if (!report.measured) return [tile(`${precision} quality`, "Not measured", report.reason), quantized];
  const [verdict, color] = report.passed === false ? ["below the gate", "bad"] : ["meets the gate", ""];
  return [
    tile(`${precision} signal to noise`, `${report.sqnr_db?.toFixed(1) ?? "–"} dB`, verdict, color),
    report.agreement !== null && tile("Top-1 agreement", `${report.agreement.toFixed(1)}%`, "with the float model"),
    report.accuracy !== null && tile("Accuracy", `${report.accuracy.toFixed(1)}%`, "on the labels"),
    quantized,
    tile("Samples evaluated", count(report.samples), sampling(report)),
  ];
}

function sampling({ held_out, chosen_on_same_samples }) {
  return `${held_out ? "held out" : "not held out"}${chosen_on_same_samples ? "; they also guided the search" : ""}`;
}

export const ENGINE_COLUMNS = ["GPU", "Precision", "Runtime", "System", "Check", "Size", ""];

export function engineCells(engine, job, bytes) {
  const built = engine.state !== "failed";
  const check = engine.executed ? pill("executed", "good") : pill("not executed");
  return [
    row(el("span.name", {}, engine.gpu), soft(engine.target)),
    engine.precision.toUpperCase(),
    `${engine.runtime} ${engine.runtime_version ?? ""}`,
    engine.os,
    built ? check : pill("failed"),
    built && size(bytes),
    built && el("a", { href: filePath(job, engine.path), download: true }, "Download"),
  ];
}

export function drawEngines({ job, engines, files }) {
  const sizes = new Map(files.map((file) => [file.path, file.size]));
  const rows = engines.map((engine) => engineCells(engine, job, sizes.get(engine.path)));
  return rows.length > 0 && card("Engines", table(ENGINE_COLUMNS, rows));
}

export function drawFiles({ job, files }) {
  const link = (path) => el("a", { href: filePath(job, path), download: true }, path);
  const rows = files.map((file) => [link(file.path), size(file.size), soft(code(file.sha256))]);
  return table(["File", "Size", "SHA-256"], [[link("manifest.json"), "", ""], ...rows]);
}
