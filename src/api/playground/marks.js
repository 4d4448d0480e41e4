// Draws an answer with its differences and its checked claims.

/** @typedef {import("./server.js").Checked} Checked */

/**
 * @param {string} tag
 * @param {object} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElement}
 */
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * @param {import("./server.js").Verdict} verdict
 * @returns {string}
 */
function percent({ confidence }) {
  return confidence === null ? "unchecked" : `${Math.round(100 * confidence)}%`;
}

/**
 * @param {import("./server.js").Verdict & {text: string}} claim
 * @returns {string}
 */
function label(claim) {
  return `${claim.text.toLowerCase()} ${percent(claim)}`;
}

/**
 * @param {Checked[]} claims
 * @returns {Checked[]} In order. A colour overlaps its object, and the one that is doubted shows.
 */
export function withoutOverlaps(claims) {
  const isDoubted = (/** @type {Checked} */ claim) => Number(claim.supported === false);
  /** @type {Checked[]} */
  const kept = [];
  for (const claim of claims.toSorted((a, b) => isDoubted(b) - isDoubted(a))) {
    if (kept.every(({ start, end }) => end <= claim.start || claim.end <= start)) kept.push(claim);
  }
  return kept.sort((a, b) => a.start - b.start);
}

/**
 * @param {import("./diff.js").Run[]} runs
 * @param {Checked[]} objects In order, and counted from the start of the first run.
 * @returns {(Node | string)[]}
 */
export function drawAnswer(runs, objects) {
  let runStart = 0;
  return runs.flatMap(({ text, differs }) => {
    const pieces = underline(text, objects, runStart);
    runStart += [...text].length;
    return differs ? [make("mark", {}, ...pieces)] : pieces;
  });
}

/**
 * @param {string} text
 * @param {Checked[]} objects
 * @param {number} offset How many code points come before `text`.
 * @returns {(Node | string)[]}
 */
function underline(text, objects, offset) {
  const points = [...text];
  const pieces = [];
  let done = 0;
  for (const object of objects) {
    const start = Math.max(object.start - offset, 0);
    const end = Math.min(object.end - offset, points.length);
    if (start >= end) continue;
    pieces.push(points.slice(done, start).join(""));
    pieces.push(make(object.supported === false ? "u" : "span", { title: label(object) }, points.slice(start, end).join("")));
    done = end;
  }
  return [...pieces, points.slice(done).join("")];
}

/**
 * @param {import("./server.js").Verification} verification
 * @returns {HTMLElement[]} A list's items, with each claim once.
 */
export function drawClaims({ objects, details, premises, removed }) {
  const entries = new Map([...objects, ...details].map((claim) => [label(claim), claim.supported]));
  for (const premise of premises) entries.set(`in the question: ${label(premise)}`, premise.supported);
  for (const name of removed) entries.set(`removed: ${name}`, false);
  return [...entries].map(([text, supported]) => make("li", { className: supported === false ? "doubted" : "" }, text));
}

/**
 * @param {string} content
 * @param {import("./server.js").Verification["fields"]} fields
 * @returns {HTMLElement[]} A table's rows, the most doubtful first.
 */
export function drawFields(content, fields) {
  const points = [...content];
  return fields
    .toSorted((a, b) => (a.confidence ?? 0) - (b.confidence ?? 0))
    .map((field) => {
      const cells = [field.path.slice(1), points.slice(field.start, field.end).join(""), percent(field)];
      return make("tr", { className: field.supported === false ? "doubted" : "" }, ...cells.map((text) => make("td", {}, text)));
    });
}
