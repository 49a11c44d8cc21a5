import { jobPath, newKey, request } from "./api.js";
import { announce, card, el, empty, field, fill, heading, lines, notice, row } from "./dom.js";
import { METRIC_TITLES } from "./quality.js";
import { sourceField } from "./source.js";
import { readSpec, showFaults, takeUp } from "./spec.js";

const MORE = "quality: {min_sqnr_db: 20}\nlabels: {team: vision}";
// Other faults may be only a field that is half typed.
const FORESEEN = ["fp8_unsupported", "int4_unsupported", "invalid_target", "unknown_metric", "unsupported_export", "unsupported_target"];
const TYPING_PAUSE_MS = 300;

// Each form stays with its entry in the browser's history, and its uploads go on meanwhile.
const drafts = new Map();
export const forgetDrafts = () => drafts.clear();

export function submitPage({ session, query }) {
  if (!session.scopes.includes("submit")) {
    const refusal = empty(`This token may only ${session.scopes.join(" and ")}`, "Sign in with one that may submit to start a job.");
    return { title: "New job", content: card(null, refusal) };
  }
  if (!drafts.has(history.state)) {
    history.replaceState(newKey(), "");
    drafts.set(history.state, newForm(session, query.get("from")));
  }
  return drafts.get(history.state);
}

function newForm(session, earlierJob) {
  const source = (...parts) => sourceField(...parts, session);
  const inputs = [
    source("model", "Model", "s3://models/sst2/model.onnx", "An ONNX file, with any weight files, or job://ID or job://NAME@ALIAS"),
    source("data", "Calibration data", "s3://datasets/sst2/calib/", "Shards, text, Parquet, pictures or clips: a prefix, a glob, files or a folder"),
    source("eval_data", "Evaluation data", "", "Optional. Without it, quality is measured on calibration samples"),
  ];
  const preparers = [
    source("tokenizer", "Tokenizer", "", "For text: a Hugging Face tokenizer.json"),
    source("config", "Preprocessor config", "", "For pictures or sound: a preprocessor_config.json"),
  ];
  const truths = [
    source("labels", "Label file", "", "For the task metric: COCO JSON, a table, transcripts, an .npy file or a folder of masks"),
    source("class_names", "Class names", "", "For labels that are words: one name a line, or a config.json"),
  ];
  const sources = [...inputs, ...preparers, ...truths];
  const section = (title, ...parts) => card(title, el("div.form", {}, parts.flat().map((part) => part.element ?? part)));
  const plan = el("div.wide.stack", { role: "status", "aria-label": "What will be built" });
  const outcome = el("div.stack", { role: "alert" });
  const go = el("button.primary", {}, "Submit job");
  const form = el(
    "form.stack.narrow",
    { onsubmit, oninput },
    heading("New job", "Name files in the store, or upload them from here"),
    section(null, inputs),
    section("Raw data", preparers, wide(field("Other preprocess fields", input("preprocess", "column: review, max_length: 128")))),
    section("Quality", qualityFields(), truths),
    section(null, optionFields(session, plan)),
    outcome,
    row(go),
  );
  const controls = form.elements;
  let key = newKey(); // Kept until the form changes, so that sending it again cannot make a second job.
  let typing, asked;

  function oninput() {
    key = newKey();
    controls.label_key.disabled = controls.folders.checked;
    clearTimeout(typing);
    typing = setTimeout(preview, TYPING_PAUSE_MS);
  }

  // The sources may not be there yet, and make no difference to which engines are built.
  async function preview() {
    const name = session.names[0].replaceAll("*", "x");
    const hasData = controls.data.value || controls.model.value.startsWith("job://");
    const spec = readSpec(controls, { model: "store://model.onnx", data: hasData ? "store://data/" : "", name, baseline: "", promote: "" });
    const answer = spec.then((fields) => post("v1/jobs/preview", fields));
    const own = (asked = answer.then(drawPlan, (error) => (FORESEEN.includes(error.code) ? notice("bad", error) : null)));
    if (await own.then(() => own === asked)) fill(plan, await own);
  }

  async function onsubmit(event) {
    event.preventDefault();
    go.disabled = true;
    for (const fault of form.querySelectorAll(".fault")) fault.remove();
    fill(outcome, notice("busy", { message: "Submitting, once the files are uploaded" }));
    const owners = [];
    try {
      const { id } = await post("v1/jobs", await readSpec(controls, await settled(sources), owners), { "Idempotency-Key": key });
      const done = { message: `Submitted as job ${id}.` };
      fill(outcome, notice("good", done));
      if (form.isConnected) location.hash = `#/jobs/${id}`;
      else announce("good", done);
    } catch (error) {
      fill(outcome, showFaults(error, owners));
      if (!form.isConnected) announce("bad", { message: `The new job was not submitted: ${error.message}` });
    }
    go.disabled = false;
  }

  async function refresh() {
    if (earlierJob) fill(outcome, takeUp(await request(jobPath(earlierJob, "spec")), sources, controls));
    earlierJob = null;
    await preview();
  }

  return { title: "New job", content: form, refresh };
}

const post = (path, spec, headers) => request(path, { method: "POST", body: JSON.stringify(spec), headers: { "Content-Type": "application/json", ...headers } });
const input = (id, placeholder) => el("input", { id, placeholder });
const select = (id, ...choices) => el("select", { id }, [...new Set(choices)].map((choice) => el("option", {}, choice)));
const wide = (element) => (element.classList.add("wide"), element);

const qualityFields = () => [
  field("Task metric", select("metric", "as the model shows", ...[...METRIC_TITLES.keys()].filter((type) => type !== "agreement"))),
  field("Most it may drop", input("max_drop", "Points under the float model")),
  field("Label column", input("label_key", "A column or an array")),
  field("Query column", input("group", "For ranking: the rows' group")),
  el("label.row.wide", {}, el("input", { id: "folders", type: "checkbox" }), "Each class has a folder of its own"),
];

function optionFields(session, plan) {
  return [
    field("Name", input("name", "From the model's file")),
    field("Target GPUs", input("targets", "Such as t4, rtx3080")),
    field("Runtime", select("runtime", session.default_runtime, "tensorrt", "tensorrt-rtx")),
    field("Precision", select("precision", "int8 where it is worth it", "int8", "fp8", "int4", "fp16", "fp32", "auto")),
    field("Method", select("method", "auto", "max", "percentile:99.99", "mse", "entropy")),
    field("Baseline", input("baseline", "An alias to be as good as")),
    field("Promote to", input("promote", "An alias to move if it succeeds")),
    wide(field("Other spec fields, in YAML", el("textarea", { id: "more", rows: 3, placeholder: MORE }))),
    plan,
  ];
}

// A source may be chosen again while another is still going up.
async function settled(sources) {
  await Promise.all(sources.map((source) => source.value()));
  return Object.assign({}, ...(await Promise.all(sources.map((source) => source.value()))));
}

function drawPlan({ engines, warnings }) {
  const describe = ({ gpu, also_for, folder, precision, is_default, runtime, version }) => {
    const shared = also_for.length ? ", which share an architecture" : "";
    const kind = [is_default ? "INT8 or else FP16" : precision.toUpperCase(), runtime, version].filter(Boolean).join(", ");
    return `One ${folder.split("-")[0]} engine for ${[gpu, ...also_for].join(" and ")}${shared}: ${kind}`;
  };
  const plan = engines.length
    ? notice("busy", { message: lines(engines.map((engine) => el("span", {}, describe(engine)))) })
    : notice("warn", { message: "Without a target GPU, no engine is built: the job ends with the ONNX model and its report." });
  return [plan, ...warnings.map((warning) => notice("warn", warning))];
}
