import { request } from "./api.js";
import { address, card, code, el, empty, heading, labels, lines, pill, region, row, soft, table } from "./dom.js";
import { date, duration, secondsBetween } from "./format.js";

const STATES = ["queued", "running", "succeeded", "partial", "failed", "cancelled"];
const TYPING_PAUSE_MS = 200;

export function jobsPage({ signal, query }) {
  const list = region(drawJobs);
  let typing;
  let latest;

  async function refresh() {
    const { search, pairs } = parseSearch(query.get("q") ?? "");
    const asked = (latest = new URLSearchParams(pairs.map((pair) => ["label", pair])));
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
    maxlength: 1000,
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

// A label's value is in quotes, or runs up to the next label. The rest is part of a name or an id.
function parseSearch(text) {
  const pairs = [];
  const rest = text.replace(/([^\s=]+)=("(?:[^"\\]|\\.)*"|.*?(?=\s+[^\s=]+=|\s*$))/g, (_, key, value) => {
    pairs.push(`${key}=${value.replace(/^"(.*)"$/, (_, inner) => inner.replace(/\\(["\\])/g, "$1"))}`);
    return "";
  });
  return { search: rest.trim().slice(0, 256), pairs };
}

function drawJobs({ jobs, next_cursor }, filters) {
  if (!jobs.length) {
    const first = empty("No jobs yet", "Start one with New job, or with ", code("calibrant submit"), ".");
    return card(null, Object.keys(filters).length ? empty("No job matches", "Try fewer filters.") : first);
  }
  const rows = jobs.map((job) => [
    lines(el("a.name", { href: `#/jobs/${job.id}` }, job.name), soft(code(job.id))),
    row(pill(job.state), activity(job)),
    row(labels(job.labels)),
    lines(date(job.created_at), job.submitted_by && soft(`by ${job.submitted_by}`)),
    job.finished_at && duration(secondsBetween(job.created_at, job.finished_at)),
  ]);
  const older = next_cursor && address("jobs", { ...filters, cursor: next_cursor });
  return [
    card(null, table(["Job", "State", "Labels", "Submitted", "Took"], rows)),
    older && row(el("a.button", { href: older }, "Older jobs")),
  ];
}

function activity(job) {
  if (job.promotion?.error && !job.error) return soft("not promoted");
  if (job.finished_at) return job.error && soft(job.error.code.replaceAll("_", " "));
  if (job.waiting_for.length) return soft("waiting for a worker");
  const stage = job.progress.find((each) => each.stage === job.stage);
  return stage && soft(`${stage.stage} ${Math.floor((100 * stage.done) / Math.max(stage.total, 1))}%`);
}
