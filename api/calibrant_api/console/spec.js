// Between the form's controls and a spec: each control has its place there, by which a fault finds its way back.
import { request } from "./api.js";
import { el, notice } from "./dom.js";

const METRIC = "quality.metrics[0]";
const OPTIONS = ["name", "targets", "runtime", "precision", "method", "baseline", "promote", "label_key"];
const PLACES = {
  ...Object.fromEntries(["model", "model_files", "data", "eval_data", "class_names", ...OPTIONS].map((id) => [id, id])),
  tokenizer: "preprocess.tokenizer",
  config: "preprocess.config",
  metric: `${METRIC}.type`,
  max_drop: `${METRIC}.max_drop`,
  group: `${METRIC}.group`,
  labels: `${METRIC}.labels`,
};
const TYPED = [...OPTIONS, "metric", "max_drop", "group"];

const stepsOf = (place) => place.match(/[^.[\]]+/g);
const isMapping = (value) => typeof value === "object" && value !== null;
const valueAt = (spec, place) => stepsOf(place).reduce((part, step) => part?.[step], spec);
const fault = (control, message) => Object.assign(new Error(message), { control, code: "invalid_spec" });

// `given` has the sources' addresses, and whatever else is to stand in for a control.
// `owners` gets the steps to each place that is set, with the control that set it.
export async function readSpec(controls, given, owners = []) {
  const spec = await readBox(controls.more, controls.more.value);
  const steps = await readBox(controls.preprocess, controls.preprocess.value.replace(/.*\S.*/, "{$&}"));
  const typed = TYPED.map((id) => [id, controls[id].selectedIndex === 0 ? "" : controls[id].value.trim()]);
  const values = { ...Object.fromEntries(typed), ...given, ...(controls.folders.checked && { label_key: "folder" }) };
  if (!values.metric && (values.labels || values.max_drop || values.group)) throw fault(controls.metric, "choose the one that the label file, the drop or the query column is for");
  owners.push(...Object.keys(spec).map((name) => [[name], controls.more]));
  for (const [path, value, control] of [
    ...Object.entries(steps).map(([name, value]) => [["preprocess", name], value, controls.preprocess]),
    ...Object.entries(values).map(([id, value]) => [stepsOf(PLACES[id]), value, controls[id] ?? controls.model]),
  ]) {
    if (value === "") continue;
    if (!put(spec, path, value)) throw fault(ownerOf(path, owners), `${path.at(-1)} is also set under "${control.labels[0].textContent}"; keep one`);
    owners.push([path, control]);
  }
  return spec;
}

async function readBox(control, body) {
  if (!body.trim()) return {};
  const { json } = await request("console/yaml", { method: "POST", body, headers: { "Content-Type": "application/yaml" } }).catch((error) => {
    throw error.status === 422 ? fault(control, error.message) : error;
  });
  // A label of 1.0 must not turn into 1.
  const fields = JSON.parse(json, (_, value, own) => (typeof value === "number" && own && own.source !== String(value) ? JSON.rawJSON(own.source) : value)) ?? {};
  if (!isMapping(fields) || Array.isArray(fields)) throw fault(control, "write each field as name: value");
  return fields;
}

// The first of those whose place goes furthest along the path.
function ownerOf(path, owners) {
  const shared = ([steps]) => [...steps, null].findIndex((step, n) => step !== path[n]);
  return owners.filter(shared).sort((a, b) => shared(b) - shared(a))[0]?.[1];
}

function put(parent, [step, ...rest], value) {
  if (rest.length) return isMapping((parent[step] ??= rest[0] === "0" ? [] : {})) && put(parent[step], rest, value);
  return !Object.hasOwn(parent, step) && ((parent[step] = value), true);
}

function remove(parent, [step, ...rest]) {
  if (rest.length) remove(parent[step], rest);
  if (!rest.length || !Object.keys(parent[step]).length) delete parent[step];
}

// JSON values are YAML too.
const asYaml = (fields, between) => Object.entries(fields).map(([name, value]) => `${name}: ${JSON.stringify(value)}`).join(between);

// Fills the form from an earlier job's spec. What no field can hold goes among the other fields.
export function takeUp({ webhook, ...spec }, sources, controls) {
  function take(id, fits) {
    const value = valueAt(spec, PLACES[id]);
    const isCrowded = PLACES[id].startsWith(METRIC) && spec.quality?.metrics?.length > 1;
    return fits(value) && !isCrowded ? (remove(spec, stepsOf(PLACES[id])), value) : undefined;
  }
  const model_files = take("model_files", isMapping);
  for (const { name, keep } of sources) {
    const value = take(name, (each) => (name === "class_names" ? typeof each === "string" : each?.length));
    if (value) keep({ [name]: value, ...(name === "model" && model_files && { model_files }) });
  }
  if (spec.targets?.every((target) => Object.keys(target).length === 1)) spec.targets = spec.targets.map(({ gpu }) => gpu).join(", ");
  if (spec.label_key === "folder") [controls.folders.checked, controls.label_key.disabled] = [delete spec.label_key, true];
  for (const id of TYPED) {
    const value = take(id, (each) => typeof each === "string" || typeof each === "number");
    if (value === undefined) continue;
    if (controls[id].options && ![...controls[id].options].some((option) => option.value === value)) controls[id].append(el("option", {}, value));
    controls[id].value = value;
  }
  if (Object.keys(spec.preprocess ?? {}).length) {
    controls.preprocess.value = asYaml(spec.preprocess, ", ");
    delete spec.preprocess;
  }
  controls.more.value = asYaml(spec, "\n");
  return webhook && notice("warn", { message: "The earlier job's webhook is secret, so it is left out. Add it among the other fields." });
}

export function showFaults(error, owners) {
  if (!error.control && error.status !== 422) return notice("bad", error);
  const faults = error.control ? [error.message] : error.message.split(/; (?=[a-z_]+[\w.[\]]*: |unknown field)/);
  const messages = faults.map((text) => {
    const control = error.control ?? blame(text, owners);
    const words = text.replace(`${PLACES[control?.id]}: `, "");
    control?.closest(".field").append(el("small.fault.error-text", {}, words));
    return control ? `${control.labels[0].textContent}: ${words}` : words;
  });
  return notice("bad", { code: error.code, message: messages.join("\n") });
}

// The server's faults begin with a place in the spec, or quote the value.
function blame(text, owners) {
  const place = text.match(/^([a-z_]+[\w.[\]]*)(?=: )/)?.[1] ?? text.match(/^unknown field "([^"]+)/)?.[1];
  const quoted = [...text.matchAll(/"([^"]+)"|'([^']+)'|^(\w+:\/\/\S*)/g)].map((found) => found[1] ?? found[2] ?? found[3]);
  const holds = ({ value }) => quoted.some((each) => value.split(",").some((part) => part.trim() === each || (each.endsWith("://") && part.includes(each))));
  const controls = owners.map(([, control]) => control);
  return (place && ownerOf(stepsOf(place), owners)) ?? controls.find(holds) ?? controls.find(({ value }) => quoted.some((each) => value.includes(each)));
}
