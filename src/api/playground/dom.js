// Finds and changes the page's elements.

/**
 * @param {string} id
 * @returns {HTMLElement}
 */
export function element(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {string} id
 * @returns {HTMLInputElement}
 */
export function field(id) {
  return /** @type {HTMLInputElement} */ (element(id));
}

/**
 * Sets only the properties that differ. Setting an equal one can still end a drag, move the caret
 * or make a screen reader speak again.
 * @param {Element | null} target
 * @param {Record<string, string | boolean>} properties
 */
export function set(target, properties) {
  if (!target) return;
  for (const [name, value] of Object.entries(properties)) {
    if (Reflect.get(target, name) !== value) Reflect.set(target, name, value);
  }
}
