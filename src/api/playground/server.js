// Talks to the server. URLs are relative, so that the page works under a gateway's prefix.

/** @typedef {{directions: string} & Record<string, number | number[] | string>} Steering */
/** @typedef {{id: string, pti: Steering | null}} Model */
/** @typedef {{prompt_tokens: number, completion_tokens: number, prompt_tokens_details: {cached_tokens: number}}} Usage */
/** @typedef {{confidence: number | null, supported: boolean | null}} Verdict */
/** @typedef {Verdict & {start: number, end: number}} Placed */
/** @typedef {Placed & {text: string}} Checked */
/**
 * @typedef {object} Verification
 * @property {string} [status] It comes last.
 * @property {Checked[]} objects
 * @property {string[]} removed
 * @property {Checked[]} details
 * @property {(Placed & {path: string})[]} fields
 * @property {(Verdict & {text: string})[]} premises
 */
/** @typedef {{delta: {content?: string}, finish_reason: string | null, verification?: Verification}} Choice */
/** @typedef {{choices?: Choice[], usage?: Usage, pti?: Steering | null, error?: {message: string}}} Chunk */

export const BASE = new URL("v1", document.baseURI).href;

/** @type {Verification} */
export const UNCHECKED = { objects: [], removed: [], details: [], fields: [], premises: [] };

/** Stands in for the status of a request that got no response. */
export const UNREACHABLE = 0;

/**
 * @param {string} path
 * @param {string} key
 * @param {RequestInit} options
 * @returns {Promise<Response>} It fails with a message for the user, and any status as its `cause`.
 */
async function send(path, key, options) {
  const headers = new Headers({ "Content-Type": "application/json" });
  // A header's characters are bytes.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  if (key) headers.set("Authorization", `Bearer ${keyBytes}`);
  const response = await fetch(`${BASE}/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.", { cause: UNREACHABLE });
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Error(key ? "The API key is wrong." : "This server needs an API key.", { cause: 401 });
  }
  // A gateway's own errors are not JSON.
  const body = await response.json().catch(() => null);
  const reason = body?.error?.message ?? `${response.status} ${response.statusText}`;
  throw new Error(`The server says: ${reason}`, { cause: response.status });
}

/**
 * @param {string} key
 * @returns {Promise<Model[]>} The model, and then its aliases.
 */
export async function listModels(key) {
  const response = await send("models", key, {});
  return (await response.json()).data;
}

/**
 * @param {object} request
 * @param {string} key
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* streamChat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await send("chat/completions", key, { method: "POST", body, signal });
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
