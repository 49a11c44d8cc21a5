// The token is kept for this tab only. Addresses are relative, so that a proxy may add a prefix.
const TOKEN = "calibrant-token";
const PATIENCE_MS = 15_000;
const SLOWEST_BYTES_PER_MS = 1000; // At which the server passes an upload on to the store.

export class ApiError extends Error {
  constructor(status, code, message) {
    super(message);
    Object.assign(this, { status, code });
  }

  // Whatever a proxy answers in the server's place says nothing of what was asked for.
  get mayPass() {
    return !this.status || this.status === 429 || this.status >= 500 || this.code === "unexpected_answer";
  }
}

export async function request(path, options = {}) {
  const { status, response } = await send(path, options);
  if (!status) throw await whyCutOff();
  if (status < 300 && response) return response;
  const stranger = `Something in front of the server, such as a proxy, answered ${status} in its place.`;
  throw new ApiError(status, response?.code ?? "unexpected_answer", response?.detail ?? stranger);
}

// Unlike fetch, XMLHttpRequest tells how far an upload has got.
function send(path, { method = "GET", body, headers = {}, signal, onprogress }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const xhr = new XMLHttpRequest();
    const token = sessionStorage.getItem(TOKEN);
    let timer;
    const giveUp = (reason) => (reject(reason), xhr.abort());
    const onabort = () => giveUp(signal.reason);
    function wait(sent) {
      clearTimeout(timer);
      const silence = new ApiError(0, "timeout", "The server did not answer in time.");
      timer = setTimeout(giveUp, PATIENCE_MS + sent / SLOWEST_BYTES_PER_MS, silence);
    }
    xhr.open(method, path);
    xhr.responseType = "json";
    for (const [name, value] of Object.entries(headers)) xhr.setRequestHeader(name, value);
    if (token) xhr.setRequestHeader("Authorization", `Bearer ${token}`);
    xhr.upload.onprogress = ({ loaded }) => (wait(loaded), onprogress?.(loaded));
    xhr.onloadend = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", onabort);
      resolve(xhr);
    };
    signal?.addEventListener("abort", onabort);
    wait(0);
    xhr.send(body);
  });
}

// A browser gives no reason, and hides a refusal that came before the body was sent. So ask again, briefly.
async function whyCutOff() {
  const { status, response } = await send("v1/session", {});
  if (!status) return new ApiError(0, "server_unreachable", "The server cannot be reached.");
  if (response?.code) return new ApiError(status, response.code, response.detail);
  return new ApiError(0, "cut_off", "The server is up, but this request was cut off on its way, perhaps by a proxy's limit.");
}

export async function signIn(token) {
  if (token !== undefined) {
    if (!/^[!-~]+$/.test(token)) throw new ApiError(401, "unauthorized", "This is not a token.");
    sessionStorage.setItem(TOKEN, token);
  }
  return request("v1/session");
}

export const signOut = () => sessionStorage.removeItem(TOKEN);
export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const joined = (parts) => parts.map(encodeURIComponent).join("/");
export const jobPath = (...parts) => `v1/jobs/${joined(parts)}`;
export const modelPath = (...parts) => `v1/models/${joined(parts)}`;
