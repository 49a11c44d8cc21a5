// One model: its aliases, its versions and the history of its releases.
import { modelPath, request } from "./api.js";
import { qualityChart } from "./chart.js";
import { address, button, card, code, el, empty, heading, jobLink, labels } from "./dom.js";
import { lines, modelAddress, pill, region, row, soft, table, when } from "./dom.js";
import { downloadLink } from "./files.js";
import { date, size, speed } from "./format.js";
import { figures } from "./quality.js";
import { releaseDialogs } from "./releases.js";

const VERSION_COLUMNS = ["Version", "Submitted", "Quality", "Engines", ""];
const RELEASES_A_PAGE = 20;

export function modelPage({ session, signal, query }, name) {
  const dialogs = session.scopes.includes("promote") && releaseDialogs(name, signal, () => model, () => refresh().catch(() => {}));
  const aliases = region((model, isOnOffer) => drawAliases(model, isOnOffer, dialogs));
  const chart = qualityChart();
  const versions = region((model) => [drawVersions(model, dialogs), pages("versions", model.next_cursor)]);
  const history = region((page) => [drawHistory(page.releases), pages("changes", page.next_cursor)]);
  let latest, model;

  function pages(list, next) {
    const link = (text, cursor) => {
      const wanted = new URLSearchParams({ ...Object.fromEntries(query), [list]: cursor });
      return el("a.button", { href: `${modelAddress(name)}?${wanted}` }, `${text} ${list}`);
    };
    return row(query.get(list) ? link("Newest", "") : null, next && link("Older", next));
  }

  async function refresh() {
    const read = (path, fields) => request(`${path}?${new URLSearchParams(fields)}`, { signal });
    const asked = (latest = Promise.all([
      read(modelPath(name), { cursor: query.get("versions") ?? "" }),
      read(modelPath(name, "releases"), { cursor: query.get("changes") || 0, limit: RELEASES_A_PAGE }),
    ]));
    const [found, releases] = await asked;
    if (asked === latest) {
      model = found;
      aliases.show({ ...model, versions: undefined }, model.versions.some((version) => !version.withdrawn) || !!model.next_cursor);
      chart.show(model.versions);
      versions.show(model);
      history.show(releases);
    }
    return 5;
  }

  const top = heading(name, "Its releases and versions", el("a.button", { href: address("jobs", { q: name }) }, "Its jobs"));
  return { title: name, content: [top, aliases, chart, versions, history], refresh };
}

function drawAliases({ name, aliases, named, rollbacks }, isOnOffer, dialogs) {
  const earlier = new Map(Object.entries(rollbacks));
  const rows = Object.entries(aliases).map(([alias, job]) => [
    pill(alias, "good"),
    lines(jobLink(job), el("code.wraps.soft", {}, `calibrant download ${name}@${alias}`)),
    named.filter((version) => version.job === job).map(engineLines),
    dialogs &&
      row(
        earlier.has(alias) && button("Roll back", () => dialogs.rollBack(alias), ".small"),
        button("Remove", () => dialogs.unalias(alias), ".small.danger"),
      ),
  ]);
  const none = isOnOffer
    ? empty("No alias yet", "Until a version is promoted, ", code(`calibrant download ${name}`), " fetches the newest.")
    : empty("Every version is withdrawn", "Deployers get nothing until one is restored, or a new job publishes.");
  const rights = !dialogs && soft("This token may not promote");
  return card("Aliases", rows.length ? table(["Alias", "Job", "Engines", ""], rows) : none, rights);
}

function drawVersions({ versions }, dialogs) {
  const rows = versions.map((version) => [
    lines(
      jobLink(version.job),
      row(
        version.aliases.map((alias) => pill(alias, "good")),
        version.withdrawn && pill("withdrawn", "bad"),
        version.state === "partial" && pill("partial"),
        labels(version.labels),
      ),
    ),
    lines(when(version.submitted_at), version.submitted_by && soft(`by ${version.submitted_by}`)),
    qualityCell(figures(version.quality)),
    engineLines(version),
    dialogs && actions(version, dialogs),
  ]);
  return card("Versions", table(VERSION_COLUMNS, rows), soft("Latest submission first"));
}

function qualityCell(all) {
  const shown = all.slice(0, 2).map(({ shown, title, unit }) => el("span", {}, shown, unit === "%" && soft(` ${title}`)));
  return shown.length ? lines(shown) : soft("not measured");
}

const engineLines = (version) => el("div.engines", {}, version.engines.map((engine) => engineLine(engine, version)));

function engineLine(engine, { withdrawn, verifications }) {
  const runtime = `${engine.runtime} ${engine.runtime_version ?? ""}`;
  const facts = [engine.part, runtime, engine.os, size(engine.size)].filter(Boolean).join(" · ");
  const gain = engine.precision !== "fp16" && speed(engine.speedup);
  return el(
    "div",
    {},
    row(el("span", {}, el("b", {}, engine.gpu), ` ${engine.precision.toUpperCase()}`), gain && el("span", {}, gain), !withdrawn && downloadLink("Download", engine.job, engine)),
    el("small.soft", {}, facts),
    drawProof(engine, verifications.filter((each) => each.sha256 === engine.sha256)),
  );
}

// The results come newest first, and the latest on each card counts.
function drawProof({ executed }, results) {
  const latest = results.filter((each, n) => results.findIndex(({ gpu }) => gpu === each.gpu) === n);
  if (!latest.length) return row(executed ? pill("ran when built", "good") : pill("not verified"));
  return latest.map(({ passed, gpu, driver, samples, sqnr_db, latency_ms, speedup, misses, time, submitted_by }) => {
    const facts = [gpu, driver && `driver ${driver}`, samples ? `${sqnr_db?.toFixed(1)} dB` : passed && "not compared"];
    const timing = [latency_ms && `${latency_ms.toPrecision(3)} ms`, speed({ value: speedup, basis: "measured" })];
    const words = el("small", { title: `${date(time)}, by ${submitted_by}` }, [...facts, ...timing].filter(Boolean).join(" · "));
    return lines(row(passed ? pill("verified", "good") : pill("failed", "bad"), words), !passed && el("small.error-text", {}, misses[0]));
  });
}

function actions({ job, withdrawn, aliases }, dialogs) {
  if (withdrawn) return row(button("Restore", () => dialogs.restore(job), ".small"));
  return row(
    button("Promote", () => dialogs.promote(job), ".small"),
    !aliases.length && button("Withdraw", () => dialogs.withdraw(job), ".small.danger"),
  );
}

function drawHistory(releases) {
  const rows = releases.map((release) => [
    when(release.time),
    release.submitted_by,
    row(el("span.name", {}, release.action), release.alias && pill(release.alias)),
    release.previous && jobLink(release.previous),
    release.job && jobLink(release.job),
    lines(release.note && el("span.note", {}, release.note), release.warnings.map((warning) => soft(warning.message))),
  ]);
  return rows.length > 0 && card("History", table(["When", "Who", "Did", "From", "Job", "Note"], rows));
}
