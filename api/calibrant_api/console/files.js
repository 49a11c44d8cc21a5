// A link or a frame cannot carry the token, so each use of a file first asks for a short-lived address.
import { jobPath, request } from "./api.js";
import { announce, el, fill, notice } from "./dom.js";

export const REPORT = "report.html";

const findLink = (job, path) => request(jobPath(job, "links", ...path.split("/")));

export function downloadLink(text, job, { path, sha256 }) {
  function onclick(event) {
    event.preventDefault();
    download(job, path, sha256).catch((error) => announce("bad", error));
  }
  return el("a", { href: `#/jobs/${encodeURIComponent(job)}`, onclick }, text);
}

// A frame that is sent a file hands it to the browser and stays blank. One that loads was sent an error.
async function download(job, path, sha256) {
  const { url, filename } = await findLink(job, path);
  announce("good", { message: `Downloading ${filename}${sha256 ? `\nSHA-256 ${sha256}` : ""}` });
  function onload() {
    if (frame.contentDocument?.URL === "about:blank") return;
    frame.remove();
    const message = `${filename} could not be fetched. If browsers cannot reach the store, set CALIBRANT_PROXY_DOWNLOADS on the server.`;
    announce("bad", { message });
  }
  const sandbox = "allow-downloads allow-same-origin";
  const frame = el("iframe", { hidden: true, sandbox, src: `${url}&save=true`, onload });
  document.body.append(frame);
}

export function reportFrame(job) {
  const holder = el("div", {});
  findLink(job, REPORT).then(
    ({ url }) => fill(holder, el("iframe", { title: "Report", sandbox: "allow-scripts", src: url })),
    (error) => fill(holder, notice("bad", error)),
  );
  return holder;
}
