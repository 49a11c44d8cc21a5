import { request } from "./api.js";
import { card, code, el, empty, heading, labels, pill, region, row, soft, table } from "./dom.js";
import { date, duration, secondsBetween } from "./format.js";

const STATES = ["queued", "running", "succeeded", "partial", "failed", "cancelled"];
const TYPING_PAUSE_MS = 200;

export function jobsPage({ signal, query }) {
  const list = region(drawJobs);
  let typing;
  let latest;

  async function refresh() {
    // A word with an equals sign is a label, and the rest is part of a name or an id.
    const words = (query.get("q") ?? "").split(/\s+/).filter(Boolean);
    const asked = (latest = new URLSearchParams(words.filter((w) => w.includes("=")).map((w) => ["label", w])));
    const search = words.filter((word) => !word.includes("=")).join(" ");
    for (const [key, value] of [["search", search], ["state", query.get("state")], ["cursor", query.get("cursor")]]) {
      if (value) asked.set(key, value);
    }
    const page = await request(`v1/jobs?${asked}`, { signal });
    if (asked === latest) list.show(page, Object.fromEntries(query));
    return search ? 10 : 2; // A search walks every record.
  }

  function filter(key, value) {
    if (value) query.set(key, value);
    else query.delete(key);
    query.delete("cursor");
    history.replaceState(null, "", `#/jobs?${query}`);
    clearTimeout(typing);
    typing = setTimeout(() => refresh().catch(() => {}), TYPING_PAUSE_MS); // The next poll reports a failure.
  }

  const search = el("input.grow", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Search by name, id or label=value",
    maxlength: 200,
    value: query.get("q"),
    oninput: (event) => filter("q", event.target.value),
  });
  const states = el(
    "select",
    { "aria-label": "State", onchange: (event) => filter("state", event.target.value) },
    el("option", { value: "" }, "Any state"),
    STATES.map((state) => el("option", { selected: state === query.get("state") }, state)),
  );
  const add = el("a.button.primary", { href: "#/submit" }, "New job");
  return { title: "Jobs", content: [heading("Jobs", "Newest first", add), row(search, states), list], refresh };
}

function drawJobs({ jobs, next_cursor }, filters) {
  if (!jobs.length) {
    const first = empty("No jobs yet", "Start one with New job, or with ", code("calibrant submit"), ".");
    return card(null, Object.keys(filters).length ? empty("No job matches", "Try fewer filters.") : first);
  }
  const rows = jobs.map((job) => [
    [el("a.name", { href: `#/jobs/${job.id}` }, job.name), el("div.soft", {}, code(job.id))],
    row(pill(job.state), activity(job)),
    row(labels(job.labels)),
    date(job.created_at),
    job.finished_at && duration(secondsBetween(job.created_at, job.finished_at)),
  ]);
  const older = next_cursor && `#/jobs?${new URLSearchParams({ ...filters, cursor: next_cursor })}`;
  return [
    card(null, table(["Job", "State", "Labels", "Submitted", "Took"], rows)),
    older && row(el("a.button", { href: older }, "Older jobs")),
  ];
}

function activity(job) {
  if (job.finished_at) return job.error && soft(job.error.code.replaceAll("_", " "));
  if (job.waiting_for.length) return soft("waiting for a worker");
  const stage = job.progress.find((each) => each.stage === job.stage);
  return stage && soft(`${stage.stage} ${Math.floor((100 * stage.done) / Math.max(stage.total, 1))}%`);
}
