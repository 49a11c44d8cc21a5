import { request } from "./api.js";
import { card, chip, el, empty, heading, modelAddress, pill, region, row, table, when } from "./dom.js";
import { count } from "./format.js";

export function modelsPage({ signal }) {
  const list = region(drawModels);
  async function refresh() {
    list.show((await request("v1/models", { signal })).models);
    return 5;
  }
  return { title: "Models", content: [heading("Models", "Everything that deployers can download, by name"), list], refresh };
}

function drawModels(models) {
  const rows = models.map(({ name, versions, latest, aliases, error }) => [
    el("a.name", { href: modelAddress(name) }, name),
    error ? el("span.error-text", {}, error.message) : row(Object.keys(aliases).map((alias) => pill(alias, "good"))),
    latest.withdrawn ? pill("all withdrawn", "bad") : row(latest.engines.map((engine) => chip(`${engine.gpu} · ${engine.precision}`))),
    count(versions),
    when(latest.created_at),
  ]);
  const none = empty("No engines yet", "A model appears here once a job with a target has published its engine.");
  return card(null, rows.length ? table(["Model", "Aliases", "Latest engines", "Versions", "Published"], rows) : none);
}
