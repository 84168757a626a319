// Calls to the server. Addresses are relative, so the page also works under a proxy's prefix.
import { load, save } from "./storage.js";

let key = load("sessionStorage", "key") ?? "";

export function setKey(given) {
  key = given;
  save("sessionStorage", "key", key);
}

export const hasKey = () => key !== "";

export class ApiError extends Error {
  constructor(message, { status = 0, code = null } = {}) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export async function request(path, options = {}) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError("the server cannot be reached");
  });
  if (response.ok) return response;
  const { status } = response;
  const body = await response.json().catch(() => null); // a proxy may send anything
  const { message = `the server answered with status ${status}`, code } = body?.error ?? {};
  throw new ApiError(message, { status, code });
}

// Yields a chat completion's chunks. Aborting closes the connection, which cancels the reply.
export async function* streamChat(fields, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let ended = false;
  for (let partial = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const lines = (partial + value).split("\n");
    partial = lines.pop();
    for (const line of lines) {
      ended ||= line === "data: [DONE]";
      if (ended || !line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message, { code: chunk.error.code });
      yield chunk;
    }
  }
  if (!ended) throw new ApiError("the connection broke off before the reply had ended");
}
