// A manifest's engines and files.
import { card, code, el, lines, pill, row, soft, table } from "./dom.js";
import { downloadLink } from "./files.js";
import { count, size, speed } from "./format.js";
import { figures } from "./quality.js";

const ENGINE_COLUMNS = ["GPU", "Precision", "Runtime", "System", "Check", "File", ""];
const ACCOUNT_COLUMNS = ["GPU", "Against FP16", "Products", "Attention", "Kernels", "Graph"];

export function drawEngines({ job, engines, files }) {
  const rows = engines.map((engine) => engineCells(engine, job, files.find((file) => file.path === engine.path)));
  const accounts = engines.filter((engine) => engine.details.kernels).map(accountCells);
  return [
    rows.length > 0 && card("Engines", table(ENGINE_COLUMNS, rows)),
    accounts.length > 0 && card("What they are made of", table(ACCOUNT_COLUMNS, accounts)),
  ];
}

function engineCells(engine, job, file) {
  const check = engine.executed ? pill("executed", "good") : pill("not executed");
  return [
    row(el("span.name", {}, [engine.gpu, ...(engine.details.also_for ?? [])].join(", ")), soft([engine.target, engine.part].filter(Boolean).join(", "))),
    engine.precision.toUpperCase(),
    `${engine.runtime} ${engine.runtime_version ?? ""}`,
    engine.os,
    file ? check : pill("failed"),
    file && lines(size(file.size), el("code.soft", { title: `SHA-256 ${file.sha256}` }, file.sha256.slice(0, 12))),
    file && downloadLink("Download", job, file),
  ];
}

function accountCells({ gpu, part, precision, details }) {
  const { kernels, speedup, graph, quality, reason, not_quantized: lost } = details;
  const byType = (counts = {}) => Object.entries(counts).map(([type, n]) => `${n} ${type.toUpperCase()}`).join(", ");
  const moved = Number.isFinite(kernels.mib_moved) && soft(`${count(kernels.mib_moved)} MiB moved`);
  const summary = lost && el("summary", {}, `${count(lost.length)} quantized in the graph, but not here`);
  const own = figures(quality).map(({ title, shown }) => `${shown} ${title}`);
  return [
    el("span.name", {}, [gpu, part].filter(Boolean).join(", ")),
    lines(precision === "fp16" ? "–" : (speed(speedup) ?? "unknown"), reason && soft(reason)),
    lines(byType(kernels.products), lost && el("details", {}, summary, lines(lost.map((layer) => code(layer))))),
    byType(kernels.attention) || null,
    lines(kernels.total ? count(kernels.total) : "unknown", moved),
    lines(code(graph), own.length > 0 && soft(own.join(", "))),
  ];
}

export function drawFiles({ job, files }) {
  const link = (file) => downloadLink(file.path, job, file);
  const rows = files.map((file) => [link(file), size(file.size), soft(code(file.sha256))]);
  return table(["File", "Size", "SHA-256"], [[link({ path: "manifest.json" }), null, null], ...rows]);
}
