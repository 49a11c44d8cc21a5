import { request } from "./api.js";
import { card, chip, code, el, empty, heading, jobLink, lines, pill, region, row, soft, table } from "./dom.js";
import { count, date, plural } from "./format.js";

export function fleetPage({ signal }) {
  const queues = region(drawQueues);
  const workers = region(drawWorkers);
  async function refresh() {
    const fleet = await request("v1/workers", { signal });
    queues.show(fleet.queues, fleet.queues.some(isUnserved) ? await readWaits(signal) : []);
    workers.show(fleet.workers.map(({ seen_at, ...worker }) => worker));
    return 2;
  }
  return { title: "Fleet", content: [heading("Fleet", "Workers, and the queues they serve"), workers, queues], refresh };
}

// A worker also serves a queue for each version that a target could pin, which is mostly noise.
const isPinned = (queue) => /\.\d+$/.test(queue);

const isUnserved = (queue) => queue.queued > 0 && !queue.workers;
const LINKED_JOBS = 3;

async function readWaits(signal) {
  const pages = await Promise.all(["running", "queued"].map((state) => request(`v1/jobs?state=${state}&limit=200`, { signal })));
  return pages.flatMap(({ jobs }) => jobs.flatMap(({ id, name, waiting_for }) => waiting_for.map((wait) => ({ id, name, ...wait }))));
}

function drawWaits(waits) {
  const links = waits.slice(0, LINKED_JOBS).map(({ id, name }) => row(jobLink(id), soft(name)));
  const others = waits.length > LINKED_JOBS && soft(`and ${plural(waits.length - LINKED_JOBS, "more job")}`);
  return lines(row(pill("no worker", "warn")), waits.length > 0 && el("span", {}, `Waiting for ${waits[0].needs}`), links, others);
}

function drawQueues(queues, waits) {
  const shown = queues.filter((queue) => queue.queued || queue.running || !isPinned(queue.name));
  const rows = shown.map((queue) => [
    code(queue.name),
    count(queue.queued),
    count(queue.running),
    isUnserved(queue) ? drawWaits(waits.filter((wait) => wait.queue === queue.name)) : count(queue.workers),
  ]);
  return card("Queues", table(["Queue", "Queued", "Running", "Workers"], rows));
}

function drawWorkers(workers) {
  const rows = workers.map((worker) => [
    lines(el("span.name", {}, worker.host), soft(`pid ${worker.pid} · since ${date(worker.started_at)}`)),
    lines(worker.details.gpu?.name ?? "No GPU", soft(runtimes(worker.details))),
    row(worker.queues.filter((queue) => !isPinned(queue)).map(chip)),
    doing(worker),
  ]);
  const none = empty("No workers", "Jobs wait until one is started with ", code("calibrant worker"), ".");
  const body = rows.length ? table(["Worker", "Hardware", "Queues", "Doing"], rows) : none;
  return card("Workers", body, soft(plural(workers.length, "worker")));
}

function doing({ problem, job, stage }) {
  if (problem) return lines(row(pill("takes no work", "bad"), code(problem.code)), el("span.error-text", {}, problem.message));
  return stage ? row(pill(stage, "busy"), job && jobLink(job)) : pill("idle"); // Another team's job has no id.
}

function runtimes({ tensorrt, tensorrt_rtx }) {
  return [tensorrt && `TensorRT ${tensorrt}`, tensorrt_rtx && `TensorRT-RTX ${tensorrt_rtx}`].filter(Boolean).join(", ");
}
