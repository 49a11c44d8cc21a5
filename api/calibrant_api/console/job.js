import { filePath, jobPath, request } from "./api.js";
import { card, code, el, empty, fill, labels, notice, pill, region, row, soft, tone } from "./dom.js";
import { count, date, duration, secondsBetween } from "./format.js";
import { drawEngines, drawFiles, drawQuality } from "./results.js";

const REPORT = "report.html";
const EVENT_TONES = { error: "bad", retry: "warn", waiting: "warn" };

export function jobPage({ session, signal }, id) {
  const top = region((job, manifest) => drawTop(job, manifest, session.scope === "submit" && cancel));
  const notices = region(drawNotices);
  const stages = region(drawStages);
  const results = region((manifest) => manifest && [drawQuality(manifest), drawEngines(manifest)]);
  const log = el("div.log", { role: "log", tabindex: 0 });
  const details = region((spec, manifest) => tabs(panels(spec, manifest, log)));
  let lastEvent = 0;
  let refusal = null;

  async function cancel() {
    if (!confirm("Cancel this job? Its work so far is stopped.")) return;
    refusal = await request(`${jobPath(id)}/cancel`, { method: "POST" }).then(() => null, (error) => error);
  }

  async function readLog(job) {
    for (;;) {
      const { events } = await request(`${jobPath(id)}/log?after=${lastEvent}`, { signal });
      if (!events.length) return;
      const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
      log.append(...events.map((event) => drawEvent(event, job)));
      if (isAtEnd) log.scrollTop = log.scrollHeight;
      lastEvent = events.at(-1).id;
    }
  }

  async function refresh() {
    const [job, manifest] = await load(id, signal);
    const { spec, progress, ...summary } = job;
    document.title = `${job.name} · Calibrant`;
    top.show(summary, manifest);
    notices.show(summary, manifest, refusal && { code: refusal.code, message: refusal.message });
    stages.show(progress);
    results.show(manifest);
    details.show(spec, manifest);
    if (!job.forgotten) await readLog(job);
    return !job.finished_at || job.webhook?.state === "pending" ? 1 : 0;
  }

  notices.classList.add("notices");
  return { title: "Job", content: [top, notices, stages, results, details], refresh };
}

// A job's files outlive its record, and a record may outlive the files.
async function load(id, signal) {
  const find = (path) => request(path, { signal }).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
  const job = await find(jobPath(id));
  if (job) return [job, job.published ? await find(`${jobPath(id)}/artifacts`) : null];
  const manifest = await request(`${jobPath(id)}/artifacts`, { signal });
  const { name, state, error, created_at, provenance } = manifest;
  const rest = { labels: {}, progress: [], waiting_for: [], spec: provenance.spec, forgotten: true };
  return [{ id, name, state, error, created_at, finished_at: created_at, ...rest }, manifest];
}

const hasReport = (manifest) => manifest?.files.some((file) => file.path === REPORT) ?? false;

function drawTop(job, manifest, cancel) {
  const took = job.finished_at && !job.forgotten && `took ${duration(secondsBetween(job.created_at, job.finished_at))}`;
  const facts = [date(job.created_at), took, job.webhook && `webhook ${job.webhook.state}`].filter(Boolean);
  return el(
    "div.heading",
    {},
    el(
      "div",
      {},
      row(el("h1", {}, job.name), pill(job.state)),
      row(soft(code(job.id), ` · ${facts.join(" · ")}`), labels(job.labels)),
    ),
    row(
      !job.finished_at && cancel && el("button.danger", { onclick: cancel }, "Cancel job"),
      hasReport(manifest) && el("a.button.primary", { href: filePath(job.id, REPORT), target: "_blank" }, "Open report"),
    ),
  );
}

function drawNotices(job, manifest, refusal) {
  const waiting = (wait) => ({ code: wait.queue, message: `Waiting for ${wait.needs}, until ${date(job.deadline_at)}.` });
  return [
    refusal && notice("bad", refusal),
    job.error && notice("bad", job.error),
    job.waiting_for.map((wait) => notice("busy", waiting(wait))),
    job.published && !manifest && notice("warn", { message: "This job's files have been removed from the store." }),
    manifest?.warnings.map((warning) => notice("warn", warning)),
  ];
}

function drawStages(progress) {
  const items = progress.map((stage) => {
    const share = stage.state === "done" || stage.state === "failed" ? 1 : stage.done / Math.max(stage.total, 1);
    const filled = el("div", {});
    filled.style.width = `${Math.max(100 * share, stage.state === "running" ? 4 : 0)}%`;
    const units = stage.state !== "done" && stage.total > 1 && `${count(stage.done)}/${count(stage.total)}`;
    const state = stage.state === "done" ? duration(stage.seconds) : stage.state;
    return el(
      `li.${stage.failed && stage.state === "done" ? "warn" : tone(stage.state)}`,
      {},
      el("div.bar", { role: "progressbar", "aria-label": stage.stage, "aria-valuenow": Math.round(100 * share) }, filled),
      el("b", {}, stage.stage),
      el("span", {}, [units, state].filter(Boolean).join(" · ")),
    );
  });
  return items.length > 0 && el("ol.card.stages", {}, items);
}

function drawEvent(event, job) {
  return el(
    `div.${EVENT_TONES[event.kind] ?? (event.code ? "bad" : "")}`,
    { title: event.time },
    soft(`${secondsBetween(job.created_at, event.time).toFixed(1)} s`),
    soft(event.stage),
    event.message === event.stage ? soft("started") : el("span", {}, event.message),
  );
}

function panels(spec, manifest, log) {
  const later = () => empty("Nothing published", "Files appear here when the job publishes them.");
  const report = () => el("iframe", { title: "Report", sandbox: "allow-scripts", src: filePath(manifest.job, REPORT) });
  return {
    Log: () => log,
    Report: hasReport(manifest) ? report : later,
    Files: manifest ? () => drawFiles(manifest) : later,
    Spec: () => el("pre", {}, JSON.stringify(spec ?? {}, null, 2)),
  };
}

function tabs(panels) {
  const panel = el("div", { role: "tabpanel" });
  const buttons = Object.keys(panels).map((name) => el("button", { role: "tab", onclick: () => choose(name) }, name));
  function choose(name) {
    for (const button of buttons) button.ariaSelected = button.textContent === name;
    fill(panel, panels[name]());
  }
  choose("Log");
  return card(null, [el("div.tabs", { role: "tablist" }, buttons), panel]);
}
