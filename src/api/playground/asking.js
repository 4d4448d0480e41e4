// Sends the page's requests, and keeps what comes of them in the state.

import { UNCHECKED, UNREACHABLE, listModels, streamChat } from "./server.js";
import { request } from "./snippets.js";
import { SIDES, currentQuestion, isCurrent, state, update } from "./state.js";

/** @typedef {import("./state.js").Answer} Answer */
/** @typedef {import("./state.js").Side} Side */

const RECONNECT_MILLISECONDS = 2000;
const UNAUTHORIZED = 401;
/** The server is gone or loading, or has come back with another model. */
const RESTARTING = [UNREACHABLE, 404, 502, 503];

/** @type {Map<Side, AbortController>} */
const running = new Map();
let reconnection = 0;

/** Learns the server's model and aliases. It keeps trying until it has them, or needs a key. */
export async function connect() {
  clearTimeout(reconnection);
  try {
    const [{ id: model, pti: usual }, ...others] = await listModels(state.key);
    const aliases = new Map(others.map(({ id, pti }) => [id.slice(model.length + 1), pti]));
    // The plain answer shows that one already.
    aliases.delete("off");
    const usualAlias = usual?.directions ?? "";
    const alias = aliases.has(state.form.alias) ? state.form.alias : usualAlias;
    update({ model, aliases, usualAlias, form: { ...state.form, alias }, needsKey: false, serverNotice: "" });
    catchUp({ isRetry: true });
  } catch (error) {
    const { message, cause } = /** @type {Error} */ (error);
    update({ serverNotice: message, needsKey: cause === UNAUTHORIZED });
    if (!state.needsKey) reconnectSoon();
  }
}

function reconnectSoon() {
  clearTimeout(reconnection);
  reconnection = setTimeout(connect, RECONNECT_MILLISECONDS);
}

/** If the model is still loading, they are asked once it has. */
export function askBoth() {
  update({ hasAsked: true });
  for (const side of SIDES) ask(side, false);
}

/** Asks again for each answer that is out of date, or that did not reach its end. */
export function catchUp({ isRetry = false } = {}) {
  if (!state.hasAsked) return;
  for (const side of SIDES) {
    const phase = state[side]?.phase;
    if (!isCurrent(side) || phase === "failed" || phase === "stopped") ask(side, isRetry);
  }
}

export function stop() {
  for (const side of SIDES) {
    const answer = state[side];
    running.get(side)?.abort();
    if (answer?.phase === "running") update({ [side]: { ...answer, phase: "stopped" } });
  }
}

/**
 * @param {Side} side
 * @param {boolean} isRetry If it fails again, only the user asks a third time.
 */
async function ask(side, isRetry) {
  const question = currentQuestion(side);
  if (!question) return;
  running.get(side)?.abort();
  const controller = new AbortController();
  running.set(side, controller);
  const started = performance.now();

  /** @type {Answer} */
  let answer = { question, phase: "running", content: "" };
  const show = (/** @type {Partial<Answer>} */ changes) => {
    answer = { ...answer, ...changes };
    if (!controller.signal.aborted) update({ [side]: answer });
  };
  show({});
  try {
    for await (const chunk of streamChat(request(question, question.photo.url), state.key, controller.signal)) {
      show(withChunk(answer, chunk, (performance.now() - started) / 1000));
    }
    show({ phase: "done" });
  } catch (error) {
    const { message, cause } = /** @type {Error} */ (error);
    show({ phase: "failed", error: namingFile(message, question.photo.name) });
    if (cause === UNAUTHORIZED) update({ needsKey: true });
    if (RESTARTING.includes(Number(cause)) && !isRetry && !controller.signal.aborted) reconnectSoon();
  }
}

/**
 * @param {string} message
 * @param {string} name Of the photo's file.
 * @returns {string} With that name in place of the request's field that held the file.
 */
function namingFile(message, name) {
  const field = /`messages(\[0\]\.content\[0\][^`]*`|`: image (\d+)):/;
  return message.replace(field, (_all, _field, page) => (page > 1 ? `${name}, page ${page}:` : `${name}:`));
}

/**
 * @param {Answer} before
 * @param {import("./server.js").Chunk} chunk
 * @param {number} seconds Since it was asked.
 * @returns {Answer}
 */
function withChunk(before, { choices, usage, pti }, seconds) {
  const answer = { ...before, seconds, usage: usage ?? before.usage };
  if (answer.applied === undefined) answer.applied = pti;
  const choice = choices?.[0];
  if (!choice) return answer;
  answer.content += choice.delta.content ?? "";
  answer.isCut ||= choice.finish_reason === "length";
  if (choice.delta.content || choice.finish_reason) answer.firstTokenSeconds ??= seconds;
  if (choice.verification) {
    const { status, ...lists } = choice.verification;
    const joined = Object.entries(lists).map(([name, list]) => [name, [...(Reflect.get(before.verification ?? {}, name) ?? []), ...list]]);
    answer.verification = { ...UNCHECKED, ...before.verification, ...Object.fromEntries(joined), status };
  }
  return answer;
}
