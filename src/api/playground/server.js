// Talks to the server. URLs are relative, so that the page works under a gateway's prefix.

/** @typedef {{directions: string} & Record<string, number | string>} Steering */
/** @typedef {{id: string, pti: Steering | null}} Model */
/** @typedef {{prompt_tokens: number, completion_tokens: number, prompt_tokens_details: {cached_tokens: number}}} Usage */
/** @typedef {{text: string, start: number, end: number, confidence: number, supported: boolean}} Checked */
/** @typedef {{objects: Checked[], removed: string[]}} Verification */
/** @typedef {{delta: {content?: string}, finish_reason: string | null, verification?: Verification}} Choice */
/** @typedef {{choices?: Choice[], usage?: Usage, error?: {message: string}}} Chunk */

export const BASE = new URL("v1", document.baseURI).href;

/** The key lasts as long as the page. A 401 raises the event `keyneeded` on the document. */
export const account = { key: "" };

/**
 * @param {string} path
 * @param {RequestInit} options
 * @returns {Promise<Response>}
 */
async function send(path, options) {
  const headers = new Headers({ "Content-Type": "application/json" });
  // A header's characters are bytes.
  const key = String.fromCharCode(...new TextEncoder().encode(account.key));
  if (key) headers.set("Authorization", `Bearer ${key}`);
  const response = await fetch(`${BASE}/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    document.dispatchEvent(new Event("keyneeded"));
    throw new Error(key ? "The API key is wrong." : "This server needs an API key.", { cause: 401 });
  }
  // A gateway's own errors are not JSON.
  const body = await response.json().catch(() => null);
  const reason = body?.error?.message ?? `${response.status} ${response.statusText}`;
  throw new Error(`The server says: ${reason}`, { cause: response.status });
}

/** @returns {Promise<Model[]>} The model, and then its aliases. */
export async function listModels() {
  return (await (await send("models", {})).json()).data;
}

/**
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await send("chat/completions", { method: "POST", body, signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const read = await reader?.read().catch(() => null);
    if (!read || read.done) throw new Error("The connection broke before the answer ended.");
    const lines = (rest + read.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      /** @type {Chunk} */
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(`The server says: ${chunk.error.message}`);
      yield chunk;
    }
  }
}
