import { signIn, signOut } from "./api.js";
import { card, el, empty, fill, notice } from "./dom.js";
import { fleetPage } from "./fleet.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { modelPage, modelsPage } from "./models.js";
import { submitPage } from "./submit.js";

const PAGES = { jobs: [jobsPage, jobPage], models: [modelsPage, modelPage], fleet: [fleetPage], submit: [submitPage] };
const RETRY_SECONDS = 3;

const [main, nav, trouble, signOutButton] = ["main", "nav", "#trouble", "#sign-out"].map((selector) =>
  document.querySelector(selector),
);
let session = null;
let visit = new AbortController();

async function route() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const address = new URL(location.hash.slice(1).replace(/^\/*/, "/"), "http://console");
  const [section, argument] = address.pathname.slice(1).split("/");
  const name = section || "jobs";
  for (const link of nav.children) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;

  let page;
  while (!signal.aborted) {
    let pause = RETRY_SECONDS;
    try {
      session ??= await signIn();
      if (signal.aborted) return;
      nav.hidden = false;
      signOutButton.hidden = !session.needs_token;
      page ??= open(name, argument, { session, signal, query: address.searchParams });
      pause = await page.refresh?.();
      trouble.hidden = true;
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) return askForToken();
      if (!(error.status === 0 || error.status >= 500)) return showFailure(error);
      trouble.textContent = `${error.message.replace(/\.?$/, ".")} Trying again…`;
      trouble.hidden = false;
    }
    if (!pause) return;
    do await new Promise((resolve) => setTimeout(resolve, pause * 1000));
    while (document.hidden && !signal.aborted);
  }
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
  session = null;
  nav.hidden = signOutButton.hidden = trouble.hidden = true;
  const input = el("input", { id: "token", type: "password", autocomplete: "current-password", required: true });
  const refusal = el("div.stack", { role: "alert" });
  async function onsubmit(event) {
    event.preventDefault();
    try {
      session = await signIn(input.value.trim());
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
      el("p.soft", {}, "Use a read or submit token from whoever runs this server. It is kept in this tab only."),
      el("div.field", {}, el("label", { for: "token" }, "Token"), input),
      refusal,
      el("button.primary", {}, "Sign in"),
    ),
  );
  input.focus();
}

signOutButton.addEventListener("click", () => {
  visit.abort();
  signOut().then(askForToken, askForToken);
});
addEventListener("hashchange", route);
route();
