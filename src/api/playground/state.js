// All that the page knows. Events change it through `update`, and the page is drawn from it alone.

/** @typedef {import("./server.js").Steering} Steering */
/** @typedef {Record<string, number>} Strengths */

/**
 * @typedef {object} Photo
 * @property {string} name
 * @property {string} type
 * @property {string} url A data URL.
 * @property {boolean} isOnDisk Whether copied code can read it by its name.
 * @property {boolean} canBeShown Browsers cannot show every kind that the server reads.
 * @property {string} [viewerUrl] For a PDF, if the browser has a viewer.
 */

/**
 * @typedef {object} Form
 * @property {Photo | null} photo
 * @property {string} question
 * @property {string} detail
 * @property {number} tokens NaN for no limit.
 * @property {string} schema JSON, or empty for free text.
 * @property {string} verify `mark`, `rewrite`, `off`, or `preset` for what the preset says.
 * @property {string} alias The name of a direction file or a preset.
 * @property {Strengths} moved The sliders that the user has moved. The others show the alias's strengths.
 */

/**
 * Everything that decides an answer.
 * @typedef {object} Question
 * @property {Photo} photo
 * @property {string} model
 * @property {string} text
 * @property {string} detail
 * @property {{max_tokens?: number, response_format?: object}} options Fields of OpenAI's API.
 * @property {{pti?: Strengths | false, verify?: string | false}} extra The fields that OpenAI's API lacks.
 */

/**
 * @typedef {object} Answer
 * @property {Question} question
 * @property {"running" | "done" | "stopped" | "failed"} phase
 * @property {string} content
 * @property {import("./server.js").Verification} [verification]
 * @property {Steering | null} [applied] As the response reports it.
 * @property {number} [firstTokenSeconds]
 * @property {number} [seconds]
 * @property {import("./server.js").Usage} [usage]
 * @property {boolean} [isCut] Whether it reached the limit on tokens.
 * @property {string} [error]
 */

/** @typedef {"plain" | "treated"} Side The second is asked with the form's steering and check. */

/**
 * @typedef {object} State
 * @property {string} model Empty until the server has answered.
 * @property {Map<string, Steering | null>} aliases
 * @property {string} usualAlias The directions that a request with no settings gets.
 * @property {string} key
 * @property {boolean} needsKey
 * @property {string} serverNotice
 * @property {string} photoNotice
 * @property {Form} form
 * @property {boolean} hasAsked From then on, a change of photo, steering or check asks again.
 * @property {Answer | null} plain
 * @property {Answer | null} treated
 * @property {{code: string, notice: string} | null} copied
 */

export const STRENGTHS = ["image_key", "image_value", "text_key", "text_value"];

/** @type {Side[]} */
export const SIDES = ["plain", "treated"];

/** @type {State} */
export const state = {
  model: "",
  aliases: new Map(),
  usualAlias: "",
  key: "",
  needsKey: false,
  serverNotice: "",
  photoNotice: "",
  form: {
    photo: null,
    question: "Describe this image in detail.",
    detail: "auto",
    tokens: NaN,
    schema: "",
    verify: "mark",
    alias: "",
    moved: {},
  },
  hasAsked: false,
  plain: null,
  treated: null,
  copied: null,
};

/** Raises `change` after each update. */
export const updates = new EventTarget();

/** @param {Partial<State>} changes */
export function update(changes) {
  Object.assign(state, changes);
  updates.dispatchEvent(new Event("change"));
}

/** @param {Partial<Form>} changes */
export function edit(changes) {
  update({ form: { ...state.form, ...changes }, copied: null });
}

/**
 * @param {string} alias
 * @returns {boolean}
 */
export function isPreset(alias) {
  return state.aliases.has(alias) && state.aliases.get(alias)?.directions !== alias;
}

/** @returns {boolean} */
export function canSteer() {
  return [...state.aliases.values()].some(Boolean);
}

/** @returns {Strengths} */
export function storedStrengths() {
  const stored = state.aliases.get(state.form.alias);
  return Object.fromEntries(STRENGTHS.map((name) => [name, Number(stored?.[name] ?? 0)]));
}

/** @returns {Strengths} */
export function strengths() {
  return { ...storedStrengths(), ...state.form.moved };
}

/**
 * @param {Side} side
 * @returns {Question | null} What the form asks now, if it has a photo and a model.
 */
export function currentQuestion(side) {
  const { photo, question, detail, tokens, verify, alias, moved } = state.form;
  const schema = parsedSchema();
  if (!photo || !state.model || schema === undefined) return null;
  /** @type {Question["options"]} */
  const options = {};
  if (!Number.isNaN(tokens)) options.max_tokens = tokens;
  if (schema) options.response_format = { type: "json_schema", json_schema: { name: "fields", schema } };
  const plain = { photo, model: state.model, text: question, detail, options };
  if (side === "plain") return { ...plain, extra: { pti: false, verify: false } };
  // What has not been changed is left to the server, so that the answer is the one that a client gets.
  /** @type {Question["extra"]} */
  const extra = Object.keys(moved).length > 0 ? { pti: strengths() } : {};
  if (verify !== "preset") extra.verify = verify !== "off" && verify;
  return { ...plain, model: alias === state.usualAlias ? state.model : `${state.model}:${alias}`, extra };
}

/** @returns {object | null | undefined} `null` if there is none, and `undefined` if it is no JSON object. */
export function parsedSchema() {
  if (!state.form.schema.trim()) return null;
  try {
    const schema = JSON.parse(state.form.schema);
    return schema?.constructor === Object ? schema : undefined;
  } catch {
    return undefined;
  }
}

/**
 * @param {Side} side
 * @returns {boolean} Whether it has an answer to what the form asks now.
 */
export function isCurrent(side) {
  const asked = state[side]?.question;
  const current = currentQuestion(side);
  if (!asked || !current) return false;
  const withoutPhoto = (/** @type {Question} */ question) => JSON.stringify({ ...question, photo: null });
  return asked.photo === current.photo && withoutPhoto(asked) === withoutPhoto(current);
}
