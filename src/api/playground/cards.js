// Draws the two answers.

import { compare } from "./diff.js";
import { element, set } from "./dom.js";
import { drawAnswer, drawObjects } from "./marks.js";
import { SIDES, STRENGTHS, isCurrent, isPreset, state } from "./state.js";

/** @typedef {import("./state.js").Answer} Answer */
/** @typedef {import("./state.js").Side} Side */

export function drawCards() {
  // Some models begin with a space.
  const texts = SIDES.map((side) => state[side]?.content.trimStart() ?? "");
  // An unfinished answer, or one to another question, would differ for no reason that matters.
  const areComparable = SIDES.every((side) => state[side]?.phase === "done" && isCurrent(side));
  const runs = areComparable ? compare(texts[0], texts[1]) : texts.map((text) => [{ text, differs: false }]);
  SIDES.forEach((side, index) => drawCard(side, runs[index]));
  set(element("stop"), { disabled: !SIDES.some((side) => state[side]?.phase === "running") });
}

/**
 * @param {Side} side
 * @param {import("./diff.js").Run[]} runs
 */
function drawCard(side, runs) {
  const answer = state[side];
  const card = element(side);
  const isOutOfDate = answer !== null && !isCurrent(side);
  card.classList.toggle("out-of-date", isOutOfDate);
  set(card, { ariaBusy: String(answer?.phase === "running") });
  set(card.querySelector(".stale"), { hidden: !isOutOfDate });
  set(card.querySelector(".applied"), { textContent: answer ? namePreset(answer) + describeTreatment(answer) : "" });
  set(card.querySelector(".timing"), { textContent: describeProgress(answer) });
  set(card.querySelector(".error"), { textContent: answer?.error ?? "" });

  const content = answer?.content ?? "";
  const trimmed = content.length - content.trimStart().length;
  const verification = answer?.verification ?? { objects: [], removed: [] };
  const objects = verification.objects.map((object) => ({ ...object, start: object.start - trimmed, end: object.end - trimmed }));
  card.querySelector(".answer")?.replaceChildren(...drawAnswer(runs, objects));
  card.querySelector(".objects")?.replaceChildren(...drawObjects(verification));
}

/**
 * A preset may also bring a decoding method or a system prompt, which the response does not report.
 * @param {Answer} answer
 * @returns {string}
 */
function namePreset({ question }) {
  const alias = question.model.slice(state.model.length + 1);
  return isPreset(alias) ? `Preset ${alias}. ` : "";
}

/**
 * @param {Answer} answer
 * @returns {string} What the server says that it did.
 */
function describeTreatment({ applied, verification }) {
  if (applied === undefined) return "";
  const check = verification ? " Checked against the photo." : "";
  const used = STRENGTHS.filter((name) => applied?.[name]);
  if (!applied || used.length === 0) return `Not steered.${check}`;
  const strengths = used.map((name) => `${name.replace("_", " ")} ${applied[name]}`).join(", ");
  const layers = Array.isArray(applied.layers) ? `, in layers ${applied.layers.join(" to ")}` : "";
  return `Steered by ${applied.directions}: ${strengths}${layers}.${check}`;
}

/**
 * @param {Answer | null} answer
 * @returns {string}
 */
function describeProgress(answer) {
  if (!answer) return state.hasAsked ? "Waiting for the server…" : "Choose a photo, and press Ask.";
  const { phase, firstTokenSeconds, seconds, usage, isCut } = answer;
  if (phase === "failed") return "";
  if (phase === "stopped") return "Stopped.";
  if (firstTokenSeconds === undefined) return "Reading the photo…";
  const start = `First token in ${firstTokenSeconds.toFixed(2)} s.`;
  if (!usage || phase === "running") return start;
  const whole = `${usage.completion_tokens} tokens in ${seconds?.toFixed(1)} s${isCut ? ", cut at the limit" : ""}.`;
  const cached = `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens were cached.`;
  return `${start} ${whole} ${cached}`;
}
