// The token is kept for this tab only. Addresses are relative, so that a proxy may add a prefix.
const TOKEN = "calibrant-token";

export class ApiError extends Error {
  constructor(status, code, message) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export async function request(path, { method = "GET", body, headers = {}, signal } = {}) {
  const token = sessionStorage.getItem(TOKEN);
  if (token) headers = { ...headers, Authorization: `Bearer ${token}` };
  let response;
  try {
    response = await fetch(path, { method, body, headers, signal });
  } catch {
    throw new ApiError(0, "server_unreachable", "The server cannot be reached.");
  }
  const answer = await response.json().catch(() => null);
  if (response.ok && (answer || response.status === 204)) return answer;
  throw new ApiError(response.status, answer?.code, answer?.detail ?? `The server answered ${response.status}.`);
}

export async function signIn(token) {
  if (token !== undefined) {
    if (!/^[!-~]+$/.test(token)) throw new ApiError(401, "unauthorized", "This is not a token.");
    sessionStorage.setItem(TOKEN, token);
  }
  return request("v1/session", { method: "POST" });
}

export async function signOut() {
  sessionStorage.removeItem(TOKEN);
  await request("v1/session", { method: "DELETE" });
}

export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;
export const filePath = (id, path) => `${jobPath(id)}/artifacts/${path.split("/").map(encodeURIComponent).join("/")}`;
