import { request } from "./api.js";
import { card, chip, code, el, empty, heading, jobLink, region, row, table } from "./dom.js";
import { date } from "./format.js";
import { ENGINE_COLUMNS, engineCells } from "./results.js";

export function modelsPage({ signal }) {
  const list = region(drawModels);
  return {
    title: "Models",
    content: [heading("Models", "Everything that deployers can download, by name"), list],
    refresh: async () => list.show((await request("v1/models", { signal })).models),
  };
}

function drawModels(models) {
  const rows = models.map(({ name, versions, latest }) => [
    el("a.name", { href: `#/models/${encodeURIComponent(name)}` }, name),
    row(latest.engines.map((engine) => chip(`${engine.gpu} · ${engine.precision}`))),
    versions,
    date(latest.created_at),
  ]);
  const none = empty("No engines yet", "A model appears here once a job with a target has published its engine.");
  return card(null, rows.length ? table(["Model", "Latest engines", "Versions", "Published"], rows) : none);
}

export function modelPage({ signal }, name) {
  const list = region(drawVersions);
  const jobs = el("a.button", { href: `#/jobs?${new URLSearchParams({ q: name })}` }, "Its jobs");
  return {
    title: name,
    content: [heading(name, code(`calibrant download ${name} --gpu GPU`), jobs), list],
    refresh: async () => list.show((await request(`v1/models/${encodeURIComponent(name)}`, { signal })).versions),
  };
}

function drawVersions(versions) {
  const all = versions.flatMap((version) => version.engines);
  const newest = new Map();
  for (const engine of all) {
    const kind = [engine.target, engine.precision, engine.runtime, engine.runtime_version, engine.os].join();
    if (!newest.has(kind)) newest.set(kind, engine);
  }
  const current = [...newest.values()];
  const earlier = all.filter((engine) => !current.includes(engine));
  current.sort((a, b) => a.target.localeCompare(b.target, "en", { numeric: true }));
  return [drawEngines("Newest for each GPU", current), earlier.length > 0 && drawEngines("Earlier", earlier)];
}

function drawEngines(title, engines) {
  const rows = engines.map((engine) => {
    const [gpu, ...rest] = engineCells(engine, engine.job, engine.size);
    return [gpu, [date(engine.created_at), el("div", {}, jobLink(engine.job))], ...rest];
  });
  return card(title, table([ENGINE_COLUMNS[0], "Published", ...ENGINE_COLUMNS.slice(1)], rows));
}
