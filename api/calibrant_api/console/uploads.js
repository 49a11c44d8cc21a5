// Sending picked files to the store, and the spec fields that then name them.
import { request } from "./api.js";
import { size } from "./format.js";

const AT_ONCE = 4;

const pathOf = (file) => file.webkitRelativePath.split("/").slice(1).join("/") || file.name;
const isHidden = (file) => /(^|\/)(\.|__MACOSX\/)/.test(pathOf(file));
export const folderOf = (files) => files[0].webkitRelativePath.split("/")[0];

export async function uploadModel(field, picked, context) {
  const files = picked.filter((file) => !isHidden(file));
  const models = files.length === 1 ? files : files.filter((file) => file.name.toLowerCase().endsWith(".onnx"));
  if (models.length !== 1) throw new Error("Choose one .onnx file, and with it only its weight files.");
  const uploads = await uploadAll(files, context);
  const { uri } = uploads.get(models[0].name);
  uploads.delete(models[0].name);
  return { [field]: uri, ...(uploads.size && { model_files: Object.fromEntries([...uploads].map(([path, each]) => [path, each.uri])) }) };
}

export async function uploadOne(field, picked, context) {
  const [{ uri }] = (await uploadAll(picked, context)).values();
  return { [field]: uri };
}

// One file, or a folder with one for each sample.
export const uploadLabels = (field, picked, context) =>
  picked.length === 1 && !folderOf(picked) ? uploadOne(field, picked, context) : uploadFolder(field, picked.filter((file) => !isHidden(file)), context);

export async function uploadData(field, picked, context) {
  const { shard_suffixes, raw_suffixes } = context.session;
  const hasArrays = picked.some((file) => !isHidden(file) && file.name.toLowerCase().endsWith(".npz")); // Then raw files are not read.
  const suffixes = hasArrays ? shard_suffixes : [...shard_suffixes, ...raw_suffixes];
  const files = picked.filter((file) => !isHidden(file) && suffixes.some((end) => file.name.toLowerCase().endsWith(end)));
  if (!files.length) throw new Error(`There is no shard or raw data among these files; give one of ${suffixes.join(", ")}.`);
  return uploadFolder(field, files, context);
}

async function uploadFolder(field, files, context) {
  const uploads = [...(await uploadAll(files, context))].sort(([a], [b]) => (a < b ? -1 : 1));
  const listing = { format: 1, files: Object.fromEntries(uploads.map(([path, { sha256, size }]) => [path, { sha256, size }])) };
  return { [field]: `${(await upload(folderOf(files) || field, JSON.stringify(listing), context.signal)).uri}/` };
}

async function uploadAll(files, { session, signal, onprogress }) {
  const large = files.find((file) => file.size > session.max_upload_size);
  if (large) throw new Error(`${large.name} is over this server's limit of ${size(session.max_upload_size)}; put it in S3.`);
  const [uploads, waiting] = [new Map(), files.values()];
  const total = files.reduce((sum, file) => sum + file.size, 0);
  let sent = 0;
  async function take() {
    for (const file of waiting) {
      let own = 0;
      const reached = (bytes) => (onprogress((sent += bytes - own), total), (own = bytes));
      uploads.set(pathOf(file), await upload(file.name, file, signal, reached).catch((error) => blame(file, error)));
    }
  }
  await Promise.all(Array.from({ length: AT_ONCE }, take));
  return uploads;
}

function upload(name, body, signal, onprogress) {
  const headers = { "Content-Type": "application/octet-stream" };
  return request(`v1/uploads?${new URLSearchParams({ name })}`, { method: "POST", body, headers, signal, onprogress });
}

// A browser refuses to read a file that has changed since it was picked, and reports that as a network fault.
async function blame(file, error) {
  const isReadable = await file.slice(0, 1).arrayBuffer().then(Boolean, () => false);
  throw new Error(isReadable ? `${file.name}: ${error.message}` : `${file.name} has changed or gone since it was chosen; choose it again.`);
}
