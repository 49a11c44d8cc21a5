import { jobPath, request } from "./api.js";
import { address, announce, button, card, code, el, empty, heading, jobLink } from "./dom.js";
import { labels, modelAddress, notice, pill, region, row, soft, tone } from "./dom.js";
import { REPORT, reportFrame } from "./files.js";
import { count, date, duration, secondsBetween } from "./format.js";
import { drawBaseline, drawQuality } from "./quality.js";
import { drawEngines, drawFiles } from "./results.js";

const EVENT_TONES = { error: "bad", retry: "warn", waiting: "warn" };

export function reportPage(_, id) {
  return { title: "Report", content: [heading("Report", jobLink(id)), card(null, reportFrame(id))] };
}

export function jobPage({ session, signal }, id) {
  const top = region((job, manifest) => drawTop(job, manifest, session.scopes.includes("submit")));
  const notices = region(drawNotices);
  const stages = region(drawStages);
  const results = region((manifest) => manifest && [drawQuality(manifest), drawBaseline(manifest), drawEngines(manifest)]);
  const later = () => empty("Nothing published", "Files appear here when the job publishes them.");
  const log = el("div.log", { role: "log", tabindex: 0 });
  const report = region((isWanted, isThere) => isWanted && (isThere ? reportFrame(id) : later()));
  const files = region((manifest) => (manifest ? drawFiles(manifest) : later()));
  const spec = region((fields) => el("pre", {}, JSON.stringify(fields ?? {}, null, 2)));
  const showReport = () => report.show(!report.hidden, hasReport(manifest));
  const details = tabs({ Log: log, Report: report, Files: files, Spec: spec }, showReport);
  let lastEvent = 0;
  let job, manifest;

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
    [job, manifest] = await load(id, signal);
    const { spec: fields, progress, ...summary } = job;
    document.title = `${job.name} · Calibrant`;
    top.show(summary, manifest);
    notices.show(summary, manifest);
    stages.show(progress);
    results.show(manifest);
    files.show(manifest);
    spec.show(fields);
    showReport();
    if (!job.forgotten) await readLog(job);
    return !job.finished_at || job.webhook?.state === "pending" ? 1 : 0;
  }

  notices.classList.add("notices");
  return { title: "Job", content: [top, notices, stages, results, details], refresh };
}

// A job's files outlive its record, and a record may outlive the files.
async function load(id, signal) {
  const find = (path) => request(path, { signal }).catch((error) => (error.status === 404 && !error.mayPass ? null : Promise.reject(error)));
  const job = await find(jobPath(id));
  if (job) return [job, job.published ? await find(`${jobPath(id)}/artifacts`) : null];
  const manifest = await request(`${jobPath(id)}/artifacts`, { signal });
  const { name, state, error, created_at, submitted_by, provenance } = manifest;
  const rest = { labels: provenance.spec?.labels ?? {}, submitted_by, progress: [], waiting_for: [], spec: provenance.spec, forgotten: true };
  return [{ id, name, state, error, created_at, finished_at: created_at, ...rest }, manifest];
}

const hasReport = (manifest) => manifest?.files.some((file) => file.path === REPORT) ?? false;

function drawTop(job, manifest, maySubmit) {
  const took = job.finished_at && !job.forgotten && `took ${duration(secondsBetween(job.created_at, job.finished_at))}`;
  const by = job.submitted_by && `by ${job.submitted_by}`;
  const facts = [date(job.created_at), by, took, job.webhook && `webhook ${job.webhook.state}`].filter(Boolean);
  const again = el("a.button", { href: address("submit", { from: job.id }) }, "Edit and resubmit");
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
      maySubmit && !job.forgotten && (job.finished_at ? again : button("Cancel job", () => cancel(job.id), ".danger")),
      manifest?.engines.some((engine) => engine.path) && el("a.button", { href: modelAddress(job.name) }, "Releases"),
      hasReport(manifest) && el("a.button.primary", { href: `#/reports/${encodeURIComponent(job.id)}` }, "Open report"),
    ),
  );
}

function cancel(id) {
  if (!confirm("Cancel this job? Its work so far is stopped.")) return;
  request(jobPath(id, "cancel"), { method: "POST" }).catch((error) => announce("bad", error));
}

function drawNotices(job, manifest) {
  const waiting = (wait) => ({ code: wait.queue, message: `Waiting for ${wait.needs}, until ${date(job.deadline_at)}.` });
  const { release, error: refusal } = job.promotion ?? {};
  const noTarget = `This job has no target, so it built no engine. To build some, start a job with the model job://${job.id}.`;
  return [
    job.error && notice("bad", job.error),
    refusal && notice(job.error ? "warn" : "bad", refusal),
    release && notice("good", { message: `Promoted to ${job.name}@${release.alias} on ${date(release.time)}.` }),
    job.waiting_for.map((wait) => notice("busy", waiting(wait))),
    job.published && !manifest && notice("warn", { message: "This job's files have been removed from the store." }),
    manifest?.state === "succeeded" && !manifest.engines.length && notice("busy", { message: noTarget }),
    [...(release?.warnings ?? []), ...(manifest?.warnings ?? [])].map((warning) => notice("warn", warning)),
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

// Every panel stays in the page, so that it keeps its scroll position and its selection.
function tabs(panels, onchoose) {
  const names = Object.keys(panels);
  const buttons = names.map((name) => el("button", { role: "tab", onclick: () => (choose(name), onchoose()) }, name));
  function choose(chosen) {
    for (const tab of buttons) tab.ariaSelected = tab.textContent === chosen;
    for (const name of names) panels[name].hidden = name !== chosen;
  }
  choose(names[0]);
  return card(null, [el("div.tabs", { role: "tablist" }, buttons), el("div", { role: "tabpanel" }, Object.values(panels))]);
}
