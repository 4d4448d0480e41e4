// Draws an answer with its differences and its checked objects.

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
 * @param {Checked} object
 * @returns {string}
 */
function label({ text, confidence }) {
  return `${text.toLowerCase()} ${confidence === null ? "unchecked" : `${Math.round(100 * confidence)}%`}`;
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
 * @returns {HTMLElement[]} A list's items, with each object once.
 */
export function drawObjects({ objects, removed }) {
  const entries = new Map(objects.map((object) => [label(object), object.supported]));
  for (const name of removed) entries.set(`removed: ${name}`, false);
  return [...entries].map(([text, supported]) => make("li", { className: supported === false ? "doubted" : "" }, text));
}
