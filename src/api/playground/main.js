// Ties the form to the two answers.

import { compare } from "./diff.js";
import { Pane } from "./pane.js";
import { account, listModels } from "./server.js";
import { curl, python, request } from "./snippets.js";

/** A drag sends a request at most this often, in milliseconds. */
const SLIDER_PAUSE = 120;

const element = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const field = (/** @type {string} */ id) => /** @type {HTMLInputElement} */ (element(id));
const sliders = ["image_key", "image_value", "text_key", "text_value"].map(field);
const [unsteered, steered] = ["unsteered", "steered"].map((id) => new Pane(element(id), showAnswers));

let model = "";
/** @type {Map<string, import("./server.js").Steering>} Each file's stored strengths. */
const files = new Map();
/** @type {{file: File, url: string} | undefined} */
let photo;
/** @type {((ways: {pti: object | false, verify: string | false}) => object) | undefined} The request that the answers belong to. */
let asked;
let rerun = 0;

/** @param {string} text */
function notify(text) {
  element("notice").textContent = text;
}

function showAnswers() {
  const runs = compare(unsteered.text, steered.text);
  [unsteered, steered].forEach((pane, side) => {
    pane.show(unsteered.text && steered.text ? runs[side] : [{ text: pane.text, differs: false }]);
  });
}

async function connect() {
  try {
    const models = await listModels();
    element("model").textContent = model = models[0].id;
    // A file's alias comes before any preset that uses it.
    for (const { pti } of models) if (pti && !files.has(pti.directions)) files.set(pti.directions, pti);
    element("directions").replaceChildren(...[...files.keys()].map((name) => new Option(name, name)));
    field("steering").disabled = files.size === 0;
    element("key-form").hidden = true;
    notify("");
    takeStoredStrengths();
  } catch (error) {
    const { message, cause } = /** @type {Error} */ (error);
    notify(message);
    if (cause !== 401) setTimeout(connect, 2000);
  }
}

function takeStoredStrengths() {
  for (const slider of sliders) {
    const stored = Number(files.get(field("directions").value)?.[slider.id] ?? 0);
    const reach = Math.max(1, Math.ceil(Math.abs(stored)));
    Object.assign(slider, { min: -reach, max: reach, step: 0.01, value: stored });
  }
  showStrengths();
}

function showStrengths() {
  for (const slider of sliders) slider.nextElementSibling?.replaceChildren(slider.valueAsNumber.toFixed(2));
  const zeros = sliders.every((slider) => slider.valueAsNumber === 0) ? "At zero, nothing is steered." : "";
  element("advice").textContent = files.size ? zeros : "This server has no directions, so it cannot steer.";
}

/** @returns {import("./snippets.js").Question} */
function readForm() {
  const strengths = Object.fromEntries(sliders.map((slider) => [slider.id, slider.valueAsNumber]));
  return {
    model,
    question: field("question").value,
    detail: field("detail").value,
    tokens: field("tokens").valueAsNumber,
    pti: files.size > 0 && { directions: field("directions").value, ...strengths },
    verify: field("verify").value || false,
  };
}

/** @param {File | undefined} file */
function choosePhoto(file) {
  if (!file) return;
  const reader = new FileReader();
  reader.onerror = () => notify(`${file.name} cannot be read.`);
  reader.onload = () => {
    photo = { file, url: String(reader.result) };
    Object.assign(element("preview"), { src: photo.url, hidden: false });
    Object.assign(element("hint"), { textContent: file.name, hidden: true });
    notify("");
    if (asked) element("ask").click();
  };
  reader.readAsDataURL(file);
}

function askSecond() {
  if (!asked) return;
  const { pti, verify } = readForm();
  const isSteered = pti && sliders.some((slider) => slider.valueAsNumber !== 0);
  const title = verify ? "Checked" : "Plain";
  element("steered-title").textContent = isSteered ? `Steered${verify ? " and checked" : ""}` : title;
  steered.ask(asked({ pti, verify }));
}

function steerAgain() {
  showStrengths();
  rerun ||= setTimeout(() => {
    rerun = 0;
    askSecond();
  }, SLIDER_PAUSE);
}

/** @param {typeof curl} write */
async function copy(write) {
  if (!photo) return notify("Choose a photo first.");
  const textContent = write(readForm(), photo.file);
  Object.assign(element("snippet"), { textContent, hidden: false });
  try {
    await navigator.clipboard.writeText(textContent);
    element("copied").textContent = "Copied. Run it in the photo's folder.";
  } catch {
    // Browsers offer the clipboard only over HTTPS, or on localhost.
    getSelection()?.selectAllChildren(element("snippet"));
    element("copied").textContent = "Copy the selected text.";
  }
}

element("form").onsubmit = (event) => {
  event.preventDefault();
  if (!photo) return notify("Choose a photo first.");
  const [question, { url }] = [readForm(), photo];
  asked = (ways) => request({ ...question, ...ways }, url);
  unsteered.ask(asked({ pti: false, verify: false }));
  askSecond();
};
element("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("ask").click();
};
element("key-form").onsubmit = (event) => {
  event.preventDefault();
  account.key = field("key").value.trim();
  connect();
};
document.addEventListener("keyneeded", () => {
  element("key-form").hidden = false;
  field("key").focus();
});

element("photo").onchange = () => choosePhoto(field("photo").files?.[0]);
// Browsers cannot show every kind that the server reads.
element("preview").onerror = () => {
  element("preview").hidden = true;
  element("hint").hidden = false;
};
document.onpaste = (event) => choosePhoto(event.clipboardData?.files[0]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  choosePhoto(event.dataTransfer?.files[0]);
};

for (const slider of sliders) slider.oninput = steerAgain;
element("directions").onchange = () => {
  takeStoredStrengths();
  steerAgain();
};
element("verify").onchange = askSecond;
element("curl").onclick = () => copy(curl);
element("python").onclick = () => copy(python);

takeStoredStrengths();
element("advice").textContent = "";
connect();
