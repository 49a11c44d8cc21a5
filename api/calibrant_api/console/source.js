// A field of the form for a model, for data or for one file: a typed address, or files that stay until they are removed.
import { button, el, fill, row } from "./dom.js";
import { plural, size } from "./format.js";
import { folderOf, uploadData, uploadLabels, uploadModel, uploadOne } from "./uploads.js";

const UPLOADERS = { model: uploadModel, data: uploadData, eval_data: uploadData, labels: uploadLabels };

export function sourceField(name, label, placeholder, hint, session) {
  const upload = UPLOADERS[name] ?? uploadOne;
  const status = el("small", { role: "status" }, hint);
  const progress = el("progress", { hidden: true, "aria-label": `Upload of ${label.toLowerCase()}` });
  const text = el("input.grow", { id: name, placeholder, required: name === "model" });
  const remove = button("Remove", () => {
    text.value = "";
    choose(null, hint);
    text.focus();
    text.dispatchEvent(new Event("input", { bubbles: true }));
  });
  let current = new AbortController();
  let chosen = null; // Gives the spec's fields, unless an address is typed.

  function choose(fields, words) {
    current.abort();
    chosen = fields;
    [text.readOnly, remove.hidden] = [!!fields, !fields];
    progress.hidden = true;
    status.classList.remove("error-text");
    fill(status, words);
  }

  // The upload starts at once. One that failed starts again when the form is submitted.
  function send(files) {
    choose(() => sending, "Uploading");
    const own = (current = new AbortController());
    function onprogress(sent, total) {
      Object.assign(progress, { hidden: false, max: total || 1, value: sent });
      fill(status, `Uploading: ${size(sent)} of ${size(total)}`);
    }
    const context = { session, signal: own.signal, onprogress };
    const sending = upload(name, files, context).then(
      (fields) => (own.signal.aborted ? value() : (choose(() => fields, "Uploaded"), fields)),
      (error) => {
        if (own.signal.aborted) return value();
        choose(() => send(files), error.message);
        status.classList.add("error-text");
        throw new Error(`${label}: ${error.message}`);
      },
    );
    sending.catch(() => {});
    return sending;
  }

  function picker(id, title, attributes) {
    function onchange() {
      const files = [...input.files];
      input.value = ""; // Or picking the same files again would do nothing.
      if (!files.length) return;
      text.value = folderOf(files) ? `${folderOf(files)}/` : files.length === 1 ? files[0].name : plural(files.length, "file");
      send(files);
    }
    const input = el("input", { id: `${name}_${id}`, type: "file", multiple: upload !== uploadOne, hidden: true, onchange, ...attributes });
    return [button(title, () => input.click()), input];
  }

  const value = () => (chosen ? chosen() : { [name]: text.value.trim() });

  // Takes up an earlier job's fields.
  function keep(fields) {
    const addresses = [fields[name]].flat();
    const uploaded = addresses[0].match(/^store:\/\/uploads\/[0-9a-f]{64}\/(.+)/);
    text.value = addresses.length > 1 ? plural(addresses.length, "source") : (uploaded?.[1] ?? addresses[0]);
    const isTyped = !uploaded && addresses.length === 1 && !fields.model_files;
    choose(isTyped ? null : () => fields, uploaded ? "Already uploaded" : hint);
  }

  const pickers = [picker("files", "Upload…"), [uploadData, uploadLabels].includes(upload) && picker("folder", "Folder…", { webkitdirectory: true })];
  const element = el("div.field.wide", {}, el("label", { for: name }, label), row(text, remove, pickers), progress, status);
  choose(null, hint);
  return { name, element, value, keep };
}
