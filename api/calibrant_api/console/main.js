import { signIn, signOut } from "./api.js";
import { card, el, empty, field, fill, notice } from "./dom.js";
import { fleetPage } from "./fleet.js";
import { jobPage, reportPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { modelPage } from "./model.js";
import { modelsPage } from "./models.js";
import { forgetDrafts, submitPage } from "./submit.js";

const PAGES = {
  jobs: [jobsPage, jobPage],
  reports: [null, reportPage],
  models: [modelsPage, modelPage],
  fleet: [fleetPage],
  submit: [submitPage],
};
const RETRY_SECONDS = 3;

const [main, nav, trouble, account, outcomes] = ["main", "nav", "#trouble", "#account", "#outcomes"].map((selector) =>
  document.querySelector(selector),
);
let visit = new AbortController();

async function route() {
  leave();
  const { signal } = (visit = new AbortController());
  const address = new URL(location.hash.slice(1).replace(/^\/*/, "/"), "http://console");
  const [section, argument] = address.pathname.slice(1).split("/");
  const name = section || "jobs";
  for (const link of nav.children) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;

  let page, session;
  while (!signal.aborted) {
    let pause = RETRY_SECONDS;
    try {
      if (!page) session = await signIn(); // For each page, since a token's rights may change.
      if (signal.aborted) return;
      nav.hidden = false;
      account.hidden = !session.needs_token;
      account.firstChild.textContent = session.name;
      page ??= open(name, argument, { session, signal, query: address.searchParams });
      pause = await page.refresh?.();
      trouble.hidden = true;
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) return askForToken();
      if (!error.mayPass) return showFailure(error);
      trouble.textContent = `${error.message.replace(/\.?$/, ".")} Trying again…`;
      trouble.hidden = false;
    }
    if (!pause) return;
    do await new Promise((resolve) => setTimeout(resolve, pause * 1000));
    while (document.hidden && !signal.aborted);
  }
}

function leave() {
  visit.abort();
  fill(outcomes);
}

// A page has a title, its content, and perhaps `refresh`, which returns the seconds until it is called again.
function open(name, argument, context) {
  const create = Object.hasOwn(PAGES, name) && PAGES[name][argument ? 1 : 0];
  if (!create) throw new Error("There is no such page.");
  const page = create(context, argument && decodeURIComponent(argument));
  document.title = `${page.title} · Calibrant`;
  fill(main, page.content);
  return page;
}

function showFailure(error) {
  trouble.hidden = true;
  fill(main, card(null, empty("Nothing to show", error.message, " ", el("a", { href: "#/jobs" }, "See all jobs"))));
}

function askForToken() {
  leave();
  nav.hidden = account.hidden = trouble.hidden = true;
  const input = el("input", { id: "token", type: "password", autocomplete: "current-password", required: true });
  const refusal = el("div.stack", { role: "alert" });
  async function onsubmit(event) {
    event.preventDefault();
    try {
      await signIn(input.value.trim());
      route();
    } catch (error) {
      fill(refusal, notice("bad", { message: error.status === 401 ? "This token is not known." : error.message }));
    }
  }
  fill(
    main,
    el(
      "form.card.stack.sign-in",
      { onsubmit },
      el("h1", {}, "Sign in"),
      el("p.soft", {}, "Use a token from whoever runs this server. It is kept in this tab only."),
      field("Token", input),
      refusal,
      el("button.primary", {}, "Sign in"),
    ),
  );
  input.focus();
}

account.lastChild.addEventListener("click", () => {
  signOut();
  forgetDrafts();
  askForToken();
});
addEventListener("hashchange", route);
route();
