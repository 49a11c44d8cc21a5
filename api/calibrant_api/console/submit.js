import { jobPath, newKey, request } from "./api.js";
import { card, el, empty, field, fill, heading, lines, notice, row } from "./dom.js";
import { sourceField } from "./source.js";

const MORE = "quality: {min_sqnr_db: 20}\nlabels: {team: vision}";
// Other faults may be only a field that is half typed.
const FORESEEN = ["fp8_unsupported", "invalid_target", "unknown_metric", "unsupported_export", "unsupported_target"];
const OPTIONS = ["name", "targets", "runtime", "precision", "method", "baseline", "promote", "label_key"];
const TYPING_PAUSE_MS = 300;

export function submitPage(context) {
  const { session, signal, query } = context;
  if (!session.scopes.includes("submit")) {
    const refusal = empty(`This token may only ${session.scopes.join(" and ")}`, "Sign in with one that may submit to start a job.");
    return { title: "New job", content: card(null, refusal) };
  }
  const sources = [
    sourceField("model", "Model", "s3://models/sst2/model.onnx", "An ONNX file, with any weight files, or job://ID", context),
    sourceField("data", "Calibration data", "s3://datasets/sst2/calib/", "Shards, text, Parquet, pictures or clips: a prefix, a glob, files or a folder", context),
    sourceField("eval_data", "Evaluation data", "", "Optional. Without it, quality is measured on calibration samples", context),
  ];
  const preparers = [
    sourceField("tokenizer", "Tokenizer", "", "For text: a Hugging Face tokenizer.json", context),
    sourceField("config", "Preprocessor config", "", "For pictures or sound: a preprocessor_config.json", context),
  ];
  const plan = el("div.wide.stack", { role: "status", "aria-label": "What will be built" });
  const outcome = el("div.stack", { role: "alert" });
  const go = el("button.primary", {}, "Submit job");
  const form = el(
    "form.stack.narrow",
    { onsubmit, oninput },
    heading("New job", "Name files in the store, or upload them from here"),
    card(null, el("div.form", {}, sources.map((source) => source.element))),
    card("Raw data", el("div.form", {}, preparers.map((source) => source.element), rawFields())),
    card(null, el("div.form", {}, optionFields(session, plan))),
    outcome,
    row(go),
  );
  const controls = form.elements;
  let key = newKey(); // Kept until the form changes, so that sending it again cannot make a second job.
  let typing, asked;

  function oninput() {
    key = newKey();
    clearTimeout(typing);
    typing = setTimeout(preview, TYPING_PAUSE_MS);
  }

  // The sources may not be there yet, and make no difference to which engines are built.
  async function preview() {
    const name = session.names[0].replaceAll("*", "x");
    const hasData = controls.data.value || controls.model.value.startsWith("job://");
    const body = specText(controls, { model: "store://model.onnx", data: hasData ? "store://data/" : "", name, baseline: "", promote: "" });
    const own = (asked = post("v1/jobs/preview", body).then(drawPlan, (error) => (FORESEEN.includes(error.code) ? notice("bad", error) : null)));
    if (await own.then(() => own === asked)) fill(plan, await own);
  }

  function post(path, body, headers) {
    return request(path, { method: "POST", body, signal, headers: { "Content-Type": "application/yaml", ...headers } });
  }

  async function onsubmit(event) {
    event.preventDefault();
    go.disabled = true;
    for (const fault of form.querySelectorAll(".fault")) fault.remove();
    fill(outcome, notice("busy", { message: "Submitting, once the files are uploaded" }));
    try {
      const body = specText(controls, await settled([...sources, ...preparers]));
      location.hash = `#/jobs/${(await post("v1/jobs", body, { "Idempotency-Key": key })).id}`;
    } catch (error) {
      fill(outcome, showFaults(controls, error));
      go.disabled = false;
    }
  }

  async function refresh() {
    if (query.get("from")) fill(outcome, takeUp(await request(jobPath(query.get("from"), "spec"), { signal }), sources, preparers, controls));
    await preview();
  }

  return { title: "New job", content: form, refresh };
}

const input = (id, placeholder) => el("input", { id, placeholder });

const rawFields = () => [
  field("Other preprocess fields", input("preprocess", "column: review, max_length: 128")),
  field("Labels", input("label_key", "A column, or folder for class folders")),
];

function optionFields(session, plan) {
  const select = (id, ...choices) => el("select", { id }, [...new Set(choices)].map((choice) => el("option", {}, choice)));
  const more = field("Other spec fields, in YAML", el("textarea", { id: "more", rows: 3, placeholder: MORE }));
  more.classList.add("wide");
  return [
    field("Name", input("name", "From the model's file")),
    field("Target GPUs", input("targets", "Such as t4, rtx3080")),
    field("Runtime", select("runtime", session.default_runtime, "tensorrt", "tensorrt-rtx")),
    field("Precision", select("precision", "int8 where it is worth it", "int8", "fp8", "fp16", "fp32", "auto")),
    field("Method", select("method", "auto", "max", "percentile:99.99", "mse", "entropy")),
    field("Baseline", input("baseline", "An alias to be as good as")),
    field("Promote to", input("promote", "An alias to move if it succeeds")),
    more,
    plan,
  ];
}

// A source may be chosen again while another is still going up.
async function settled(sources) {
  await Promise.all(sources.map((source) => source.value()));
  return Object.assign({}, ...(await Promise.all(sources.map((source) => source.value()))));
}

// JSON values are YAML too. The user's own lines go first, so that an error's line number is theirs.
function specText(controls, { tokenizer = "", config = "", ...given }) {
  const typed = OPTIONS.map((name) => [name, controls[name].selectedIndex === 0 ? "" : controls[name].value.trim()]);
  const steps = [asYaml({ tokenizer, config }, ", "), controls.preprocess.value.trim()].filter(Boolean).join(", ");
  return [controls.more.value, asYaml({ ...Object.fromEntries(typed), ...given }), steps && `preprocess: {${steps}}`].filter(Boolean).join("\n");
}

const asYaml = (fields, between = "\n") =>
  Object.entries(fields).flatMap(([name, value]) => (value === "" ? [] : `${name}: ${JSON.stringify(value)}`)).join(between);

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

// Fills the form from an earlier job's spec. What no field can hold goes among the other fields.
function takeUp({ model_files, webhook, ...spec }, sources, preparers, controls) {
  for (const { name, keep } of sources) {
    if (spec[name]?.length) keep({ [name]: spec[name], ...(name === "model" && model_files && { model_files }) });
    delete spec[name];
  }
  if (Object.keys(spec.preprocess ?? {}).length) {
    for (const { name, keep } of preparers) {
      if (spec.preprocess[name]) keep({ [name]: spec.preprocess[name] });
      delete spec.preprocess[name];
    }
    controls.preprocess.value = asYaml(spec.preprocess, ", ");
    delete spec.preprocess;
  }
  if (spec.targets?.every((target) => Object.keys(target).length === 1)) spec.targets = spec.targets.map(({ gpu }) => gpu).join(", ");
  for (const name of OPTIONS.filter((name) => typeof spec[name] === "string")) {
    const choices = [...(controls[name].options ?? [])].map((option) => option.value);
    if (choices.length && !choices.includes(spec[name])) controls[name].append(el("option", {}, spec[name]));
    controls[name].value = spec[name];
    delete spec[name];
  }
  controls.more.value = asYaml(spec);
  return webhook && notice("warn", { message: "The earlier job's webhook is secret, so it is left out. Add it among the other fields." });
}

// The server's faults begin with a spec field's name, or quote the value. Each is shown under its control.
function showFaults(controls, error) {
  if (error.status !== 422) return notice("bad", error);
  const own = ["model", "data", "eval_data", "tokenizer", "config", "preprocess", ...OPTIONS].map((name) => controls[name]);
  const quotes = (text, { value }) => {
    const typed = value.split(/[,\s]+/).flatMap((word) => [word, word.replace(/^(?!s3|store|job)(\w+:\/\/).*/, "$1")]);
    return text.split(/[\s"']+/).some((word) => word && typed.includes(word));
  };
  const messages = error.message.split(/; (?=[a-z_]+[\w.[\]]*: |unknown field)/).map((fault) => {
    const [lead, name] = fault.match(/^([a-z_]+)[\w.[\]]*: /) ?? [];
    const named = own.find((control) => control.id === name);
    const isOwnLine = lead || /^(line \d|unknown field)/.test(fault);
    const control = named ?? (isOwnLine ? controls.more : own.find((each) => each.tagName === "INPUT" && quotes(fault, each)));
    const words = named ? fault.slice(lead.length) : fault;
    control?.closest(".field").append(el("small.fault.error-text", {}, words));
    return control ? `${control.labels[0].textContent}: ${words}` : words;
  });
  return notice("bad", { code: error.code, message: messages.join("\n") });
}
