// Draws the two answers.

import { compare } from "./diff.js";
import { element, set } from "./dom.js";
import { drawAnswer, drawClaims, drawFields, withoutOverlaps } from "./marks.js";
import { UNCHECKED } from "./server.js";
import { SIDES, STRENGTHS, isCurrent, isPreset, state } from "./state.js";

/** @typedef {import("./state.js").Answer} Answer */
/** @typedef {import("./state.js").Side} Side */

/** @type {Record<string, string>} */
const STATUSES = {
  doubted: "Doubted: something here may be wrong.",
  supported: "Supported: the check doubts nothing.",
  unchecked: "Unchecked: the check could not judge all of this.",
};

export function drawCards() {
  // Some models begin with a space.
  const texts = SIDES.map((side) => state[side]?.content.trimStart() ?? "");
  // An unfinished answer, or one to another question, would differ for no reason that matters.
  const areComparable = SIDES.every((side) => state[side]?.phase === "done" && isCurrent(side));
  const runs = areComparable ? compare(texts[0], texts[1]) : texts.map((text) => [{ text, differs: false }]);
  SIDES.forEach((side, index) => drawCard(side, runs[index]));
  set(element("echo"), { textContent: state.treated && !state.treated.error ? texts[1] || "…" : "" });
  drawFieldTable();
  set(element("stop"), { disabled: !SIDES.some((side) => state[side]?.phase === "running") });
}

function drawFieldTable() {
  const { content = "", verification = UNCHECKED, question } = state.treated ?? {};
  const card = element("fields");
  set(card, { hidden: verification.fields.length === 0 });
  set(card.querySelector("img"), question?.photo.canBeShown ? { src: question.photo.url, hidden: false } : { hidden: true });
  const viewerUrl = verification.fields.length > 0 && question?.photo.viewerUrl;
  set(card.querySelector("iframe"), viewerUrl ? { src: `${viewerUrl}#toolbar=0&view=FitH`, hidden: false } : { hidden: true });
  card.querySelector("tbody")?.replaceChildren(...drawFields(content, verification.fields));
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
  const verification = answer?.verification ?? UNCHECKED;
  const { objects, details, fields, status = "" } = verification;
  const claims = withoutOverlaps([...objects, ...details, ...fields.map((field) => ({ ...field, text: field.path }))]);
  const placed = claims.map((claim) => ({ ...claim, start: claim.start - trimmed, end: claim.end - trimmed }));
  card.querySelector(".answer")?.replaceChildren(...drawAnswer(runs, placed));
  card.querySelector(".objects")?.replaceChildren(...drawClaims(verification));
  set(card.querySelector(".status"), { textContent: STATUSES[status] ?? "", className: `status ${status}` });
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
