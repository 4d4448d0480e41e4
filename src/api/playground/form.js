// Draws all of the page but the answers.

import { element, field, set } from "./dom.js";
import { STRENGTHS, canSteer, isPreset, parsedSchema, state, storedStrengths, strengths } from "./state.js";

/** The server takes no strength beyond this. */
const STRONGEST = 4;

export function drawForm() {
  const { photo, question, detail, tokens, schema, verify, alias } = state.form;
  set(element("model"), { textContent: state.model });
  set(element("notice"), { textContent: state.serverNotice });
  set(element("photo-notice"), { textContent: state.photoNotice });
  drawKeyForm();

  set(element("hint"), { textContent: photo?.name ?? "Drop, paste or pick a photo or a PDF", hidden: Boolean(photo?.canBeShown) });
  set(element("preview"), photo?.canBeShown ? { src: photo.url, hidden: false } : { hidden: true });
  set(element("question"), { value: question });
  set(element("detail"), { value: detail });
  setNumber(field("tokens"), tokens);
  set(element("schema"), { value: schema });
  field("schema").setCustomValidity(parsedSchema() === undefined ? "This must be a JSON object." : "");
  set(element("verify-as-preset"), { hidden: !isPreset(alias), disabled: !isPreset(alias) });
  set(element("verify"), { value: verify });
  drawAliases();
  drawSliders();

  set(element("snippet"), { textContent: state.copied?.code ?? "", hidden: !state.copied?.code });
  set(element("copied"), { textContent: state.copied?.notice ?? "" });
}

/**
 * Text that spells the same number stays as it is being typed.
 * @param {HTMLInputElement} input
 * @param {number} number
 */
function setNumber(input, number) {
  if (!Object.is(input.valueAsNumber, number)) input.valueAsNumber = number;
}

function drawKeyForm() {
  const appears = state.needsKey && element("key-form").hidden;
  set(element("key-form"), { hidden: !state.needsKey });
  if (appears) field("key").focus();
}

function drawAliases() {
  const names = [...state.aliases.keys()];
  const files = names.filter((name) => !isPreset(name));
  const options = files.length ? files.map((name) => new Option(name, name)) : [new Option("None", "")];
  options.push(...names.filter(isPreset).map((name) => new Option(`Preset: ${name}`, name)));
  const list = /** @type {HTMLSelectElement} */ (element("alias"));
  const texts = (/** @type {HTMLOptionElement[]} */ all) => all.map((option) => option.text).join("\n");
  if (texts([...list.options]) !== texts(options)) list.replaceChildren(...options);
  set(list, { value: state.form.alias });
}

function drawSliders() {
  const cannotSteer = Boolean(state.model) && !canSteer();
  const stored = storedStrengths();
  const current = strengths();
  for (const name of STRENGTHS) {
    const needed = Math.max(Math.floor(Math.abs(stored[name])) + 1, Math.ceil(Math.abs(current[name])));
    // A scale that shrank during a drag would pull the value with it.
    const least = field(name).matches(":active, :focus") ? Number(field(name).max) : 0;
    const reach = Math.min(STRONGEST, Math.max(needed, least));
    const typed = field(`${name}-typed`);
    set(field(name), { min: `${-reach}`, max: `${reach}`, value: `${current[name]}`, disabled: !canSteer() });
    set(typed, { disabled: !canSteer() });
    // The strengths are not known before the server has answered, and "-" is no number yet.
    if (typed !== document.activeElement) setNumber(typed, state.model ? current[name] : NaN);
  }
  set(element("reset"), { disabled: Object.keys(state.form.moved).length === 0 });
  let advice = "";
  if (cannotSteer) advice = "This server has no directions, so it cannot steer.";
  else if (state.model && Object.values(current).every((strength) => strength === 0)) advice = "At zero, nothing is steered.";
  set(element("advice"), { textContent: advice });
}
