// The dialogs that change a model's releases. Each names what it shows, so a stale one changes nothing.
import { modelPath, newKey, request } from "./api.js";
import { announce, button, el, field, fill, notice, row } from "./dom.js";

const FORCIBLE = ["interface_changed", "targets_dropped", "profiles_changed", "quality_unproven", "verification_failed"];

function describeRelease({ name, number, action, alias, job, previous, note }) {
  const [already, unrecorded] = number ? ["", ""] : ["already ", ` Nothing changed${note ? ", so the note is not in the history" : ""}.`];
  if (!alias) return `Job ${job} is ${already}${action === "withdraw" ? "withdrawn" : "on offer"}.${unrecorded}`;
  if (!job) return `${name}@${alias} is removed.`;
  return `${name}@${alias} ${already}names ${job}${previous && previous !== job ? `, in place of ${previous}` : ""}.${unrecorded}`;
}

const lookUp = (jobs, alias) => (Object.hasOwn(jobs, alias) ? jobs[alias] : "");

export function releaseDialogs(name, signal, currentModel, refresh) {
  // From a model, `plan` gives the words to show and, if there is something to do, the request but for its note.
  function ask(action, plan, controls = []) {
    const explanation = el("p", {});
    const note = el("input", { id: "note", maxlength: 1000, placeholder: "Why, for the history" });
    const force = el("input", { type: "checkbox" });
    const forcing = el("label.row", {}, force, `${action} all the same`);
    const refusal = el("div.stack", { role: "alert" });
    const [go, leave] = [el("button.primary", {}, action), button("Cancel", () => dialog.close())];
    const headers = { "Content-Type": "application/json", "Idempotency-Key": newKey() };
    let model = currentModel();

    // A refusal, and the leave to override it, are for one change only.
    function begin() {
      const { words, method } = plan(model);
      fill(explanation, words);
      fill(refusal);
      [go.disabled, force.checked, forcing.hidden] = [!method, false, true];
    }

    function setSending(isSending) {
      go.disabled = choices.disabled = isSending;
      leave.textContent = isSending ? "Close" : "Cancel"; // What is sent cannot be called back.
    }

    async function onsubmit(event) {
      event.preventDefault();
      const { method, path, fields } = plan(model);
      const body = JSON.stringify({ ...fields, note: note.value, ...(force.checked && { force: true }) });
      setSending(true);
      try {
        const release = await request(modelPath(name, ...path), { method, body, headers });
        dialog.close();
        announce(release.number ? "good" : "warn", { message: describeRelease(release) }, release.warnings);
        await refresh();
      } catch (error) {
        await refresh();
        setSending(false);
        if (JSON.stringify(plan(model)) !== JSON.stringify(plan((model = currentModel())))) begin();
        else if (FORCIBLE.includes(error.code)) forcing.hidden = false;
        if (dialog.open) fill(refusal, notice("bad", error));
        else announce("bad", { code: error.code, message: `${action}: ${error.message}` });
      }
    }

    const choices = el("fieldset.stack", { oninput: begin }, controls);
    const form = el("form.stack", { onsubmit }, el("h1", {}, action), choices, explanation, field("Note", note), refusal, forcing, row(go, leave));
    const dialog = el("dialog.card", { "aria-label": action, onclose: () => dialog.remove() }, form);
    signal.addEventListener("abort", () => dialog.close());
    begin();
    document.body.append(dialog);
    dialog.showModal();
  }

  function promote(job) {
    const pattern = String.raw`\s*[A-Za-z0-9][\w.\-]*\s*`;
    const input = el("input", { id: "alias", value: "production", list: "aliases", required: true, pattern, title: "A word such as production" });
    const known = el("datalist", { id: "aliases" }, Object.keys(currentModel().aliases).map((each) => el("option", {}, each)));
    function plan({ aliases }) {
      const alias = input.value.trim().toLowerCase();
      const previous = lookUp(aliases, alias);
      if (previous === job) return { words: `${name}@${alias} already names job ${job}. Choose another alias.` };
      const words = `Deployers who ask for this alias will get job ${job}. ${previous ? `It names ${previous} now.` : "It is a new alias."}`;
      return { words, method: "PUT", path: ["aliases", alias], fields: { job, previous } };
    }
    ask("Promote", plan, [field("Alias", input), known]);
  }

  function rollBack(alias) {
    ask("Roll back", ({ aliases, rollbacks }) => {
      const [previous, job] = [lookUp(aliases, alias), lookUp(rollbacks, alias)];
      if (!job) return { words: `${name}@${alias} has no earlier job to go back to.` };
      const words = `${name}@${alias} will name ${job} again, in place of ${previous}.`;
      return { words, method: "POST", path: ["aliases", alias, "rollback"], fields: { previous, job } };
    });
  }

  function unalias(alias) {
    ask("Remove", ({ aliases }) => {
      const previous = lookUp(aliases, alias);
      if (!previous) return { words: `${name}@${alias} is removed already.` };
      const words = `Deployers who ask for ${name}@${alias} will get an error, in place of job ${previous}.`;
      return { words, method: "DELETE", path: ["aliases", alias], fields: { previous } };
    });
  }

  const offering = (action, method, job, words) => ask(action, () => ({ words, method, path: ["withdrawn", job] }));

  return {
    promote,
    rollBack,
    unalias,
    withdraw: (job) => offering("Withdraw", "PUT", job, `Only those who ask for job ${job} by its id will get it.`),
    restore: (job) => offering("Restore", "DELETE", job, `Job ${job} will be on offer again.`),
  };
}
