// The dialogs that change a model's releases. Each names what the page showed, so a stale page changes nothing.
import { modelPath, newKey, request } from "./api.js";
import { announce, button, el, field, fill, notice, row } from "./dom.js";

const FORCIBLE = ["interface_changed", "targets_dropped", "profiles_changed", "quality_unproven"];

function describeRelease({ name, action, alias, job, previous }) {
  if (!alias) return `Job ${job} is ${action === "withdraw" ? "withdrawn" : "on offer again"}.`;
  if (!job) return `${name}@${alias} is removed.`;
  return `${name}@${alias} names ${job}${previous && previous !== job ? `, in place of ${previous}` : ""}.`;
}

export function releaseDialogs(name, signal, onchange) {
  // `change` gives the method, the path under the model, and the body but for its note.
  function ask(action, explanation, change, controls = []) {
    const note = el("input", { id: "note", maxlength: 1000, placeholder: "Why, for the history" });
    const force = el("input", { type: "checkbox" });
    const forcing = el("label.row", { hidden: true }, force, `${action} all the same`);
    const refusal = el("div.stack", { role: "alert" });
    const go = el("button.primary", {}, action);
    const headers = { "Content-Type": "application/json", "Idempotency-Key": newKey() };
    async function onsubmit(event) {
      event.preventDefault();
      go.disabled = true;
      const [method, path, fields] = change();
      const body = JSON.stringify({ ...fields, note: note.value, ...(force.checked && { force: true }) });
      try {
        const release = await request(modelPath(name, ...path), { method, body, headers });
        dialog.close();
        announce("good", { message: describeRelease(release) }, release.warnings);
      } catch (error) {
        fill(refusal, notice("bad", error));
        if (FORCIBLE.includes(error.code)) forcing.hidden = false;
        go.disabled = false;
      }
      onchange();
    }
    const buttons = row(go, button("Cancel", () => dialog.close()));
    const form = el("form.stack", { onsubmit }, el("h1", {}, action), el("p", {}, explanation), controls, field("Note", note), refusal, forcing, buttons);
    const dialog = el("dialog.card", { "aria-label": action, onclose: () => dialog.remove() }, form);
    signal.addEventListener("abort", () => dialog.close());
    document.body.append(dialog);
    dialog.showModal();
  }

  function promote(job, aliases) {
    const named = new Map(Object.entries(aliases));
    const chosen = () => alias.value.trim().toLowerCase();
    const present = el("small", {});
    const oninput = () => fill(present, named.has(chosen()) ? `It names ${named.get(chosen())} now` : "A new alias");
    const pattern = String.raw`\s*[A-Za-z0-9][\w.\-]*\s*`;
    const alias = el("input", { id: "alias", value: "production", list: "aliases", required: true, pattern, title: "A word such as production", oninput });
    const known = el("datalist", { id: "aliases" }, [...named.keys()].map((each) => el("option", {}, each)));
    oninput();
    const change = () => ["PUT", ["aliases", chosen()], { job, previous: named.get(chosen()) ?? "" }];
    ask("Promote", `Deployers who ask for this alias will get job ${job}.`, change, [field("Alias", alias, present), known]);
  }

  return {
    promote,
    rollBack: (alias, previous, job) =>
      ask("Roll back", `${name}@${alias} will name ${job} again, in place of ${previous}.`, () => ["POST", ["aliases", alias, "rollback"], { previous, job }]),
    unalias: (alias, previous) =>
      ask("Remove", `Deployers who ask for ${name}@${alias} will get an error.`, () => ["DELETE", ["aliases", alias], { previous }]),
    withdraw: (job) => ask("Withdraw", `Only those who ask for job ${job} by its id will get it.`, () => ["PUT", ["withdrawn", job]]),
    restore: (job) => ask("Restore", `Job ${job} will be on offer again.`, () => ["DELETE", ["withdrawn", job]]),
  };
}
