// Turns what the user does into changes of the state.

import { askBoth, catchUp, connect, stop } from "./asking.js";
import { drawCards } from "./cards.js";
import { element, field, set } from "./dom.js";
import { drawForm } from "./form.js";
import { readPhoto } from "./photo.js";
import { curl, python } from "./snippets.js";
import { STRENGTHS, currentQuestion, edit, isPreset, state, update, updates } from "./state.js";

/** A drag asks again at most this often. */
const DRAG_PAUSE_MILLISECONDS = 120;
const NO_PHOTO = "Choose a photo first.";

let dragTimer = 0;
/** @type {File | undefined} Reading takes time, so an earlier file may finish after it. */
let latestFile;

function draw() {
  drawForm();
  drawCards();
}

/** After a change that needs no press of Ask. */
function askAgain() {
  if (/** @type {HTMLFormElement} */ (element("form")).checkValidity()) catchUp();
}

/**
 * @param {File | undefined} file
 * @param {boolean} isOnDisk
 */
async function choosePhoto(file, isOnDisk) {
  if (!file) return;
  latestFile = file;
  try {
    const photo = await readPhoto(file, isOnDisk);
    if (file !== latestFile) return;
    update({ photoNotice: "" });
    edit({ photo });
    askAgain();
  } catch (error) {
    update({ photoNotice: /** @type {Error} */ (error).message });
  }
}

/** @param {string} alias */
function chooseAlias(alias) {
  const ownCheck = state.form.verify === "preset" ? "mark" : state.form.verify;
  edit({ alias, moved: {}, verify: isPreset(alias) ? "preset" : ownCheck });
  askAgain();
}

/**
 * @param {string} name
 * @param {HTMLInputElement} input Its slider, or the field to type it in.
 */
function setStrength(name, input) {
  if (!input.validity.valid || Number.isNaN(input.valueAsNumber)) return;
  edit({ moved: { ...state.form.moved, [name]: input.valueAsNumber } });
  dragTimer ||= setTimeout(() => {
    dragTimer = 0;
    askAgain();
  }, DRAG_PAUSE_MILLISECONDS);
}

/** @param {typeof curl} write */
async function copy(write) {
  if (!(/** @type {HTMLFormElement} */ (element("form")).reportValidity())) return;
  const question = currentQuestion("treated");
  if (!question) return update({ copied: { code: "", notice: state.form.photo ? state.serverNotice : NO_PHOTO } });
  const code = write(question, Boolean(state.key));
  const photo = question.photo.isOnDisk ? "Run it in the photo's folder." : "The photo is in the code.";
  const where = state.key ? `${photo} Set PTI_API_KEY to your key first.` : photo;
  try {
    await navigator.clipboard.writeText(code);
    update({ copied: { code, notice: `Copied. ${where}` } });
  } catch {
    // Browsers offer the clipboard only over HTTPS, or on localhost.
    update({ copied: { code, notice: `Copy the selected text. ${where}` } });
    getSelection()?.selectAllChildren(element("snippet"));
  }
}

element("form").onsubmit = (event) => {
  event.preventDefault();
  if (!state.form.photo) return update({ photoNotice: NO_PHOTO });
  askBoth();
  // The notice says why nothing can be answered yet.
  if (!state.model) return element("notice").scrollIntoView();
  // On a narrow screen the answers are below the form.
  const isBelowForm = element("results").offsetTop > element("form").offsetTop;
  if (isBelowForm) element("results").scrollIntoView();
};
element("key-form").onsubmit = (event) => {
  event.preventDefault();
  update({ key: field("key").value.trim() });
  connect();
};
element("stop").onclick = stop;
element("curl").onclick = () => copy(curl);
element("python").onclick = () => copy(python);

element("photo").onchange = () => {
  choosePhoto(field("photo").files?.[0], true);
  // Otherwise the same file, picked again after another was dropped, would be no change.
  field("photo").value = "";
};
document.onpaste = (event) => {
  // Text from an office program comes with a picture of itself.
  const isTyping = event.target instanceof HTMLTextAreaElement && event.clipboardData?.getData("text/plain");
  if (!isTyping) choosePhoto(event.clipboardData?.files[0], false);
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  // It may come from another page.
  choosePhoto(event.dataTransfer?.files[0], false);
};

element("question").oninput = () => edit({ question: field("question").value });
element("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("ask").click();
};
element("detail").oninput = () => edit({ detail: field("detail").value });
element("tokens").oninput = () => edit({ tokens: field("tokens").valueAsNumber });
element("verify").oninput = () => {
  edit({ verify: field("verify").value });
  askAgain();
};
element("alias").oninput = () => chooseAlias(field("alias").value);
element("schema").oninput = () => edit({ schema: field("schema").value });
// A browser cannot say what is wrong with a field that is out of sight.
element("schema").oninvalid = () => set(element("schema-panel"), { open: true });
element("reset").onclick = () => {
  edit({ moved: {} });
  askAgain();
};
for (const name of STRENGTHS) {
  for (const input of [field(name), field(`${name}-typed`)]) input.oninput = () => setStrength(name, input);
  field(`${name}-typed`).onblur = draw;
}

updates.addEventListener("change", draw);
draw();
connect();
