// A question as a request, and as code that sends it. The code reads the key from the environment.

import { BASE } from "./server.js";

/** @typedef {import("./state.js").Question} Question */

/**
 * @param {Question} question
 * @param {string} url Of the photo.
 * @returns {object}
 */
export function request({ model, text, detail, options, extra }, url) {
  const content = [
    { type: "image_url", image_url: { url, detail } },
    { type: "text", text },
  ];
  return { model, messages: [{ role: "user", content }], ...options, ...extra };
}

/**
 * @param {string} text
 * @returns {string}
 */
function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

/**
 * @param {Question} question
 * @returns {string[]} Shell commands that print its request.
 */
function printRequest(question) {
  const { url, type, name, isOnDisk } = question.photo;
  const print = (/** @type {string} */ text) => `printf %s ${shellQuoted(text)}`;
  if (!isOnDisk) return [print(JSON.stringify(request(question, url)))];
  // Within a JSON string the quotes would be escaped, so no text can look like this.
  const [before, after] = JSON.stringify(request(question, "")).split('"url":""');
  return [print(`${before}"url":"data:${type};base64,`), `base64 < ${shellQuoted(name)} | tr -d '\\n'`, print(`"${after}`)];
}

/**
 * @param {Question} question
 * @param {boolean} hasKey
 * @returns {string}
 */
export function curl(question, hasKey) {
  const key = hasKey ? ' \\\n  -H "Authorization: Bearer ${PTI_API_KEY:?set it to your key}"' : "";
  return `{
  ${printRequest(question).join("\n  ")}
} | curl ${shellQuoted(`${BASE}/chat/completions`)}${key} \\
  -H 'Content-Type: application/json' --data-binary @-
`;
}

/**
 * @param {unknown} value
 * @returns {string} JSON, with Python's spelling of the three words that it has outside strings.
 */
function inPython(value) {
  /** @type {Record<string, string>} */
  const words = { true: "True", false: "False", null: "None" };
  return JSON.stringify(value).replace(/"(?:[^"\\]|\\.)*"|true|false|null/g, (found) => words[found] ?? found);
}

/**
 * @param {Question} question
 * @param {boolean} hasKey
 * @returns {string}
 */
export function python({ photo, model, text, detail, options, extra }, hasKey) {
  const quoted = JSON.stringify;
  const fileAsUrl = `${quoted(`data:${photo.type};base64,`)} + base64.b64encode(Path(${quoted(photo.name)}).read_bytes()).decode()`;
  const imports = [
    photo.isOnDisk ? "import base64\n" : "",
    hasKey ? "import os\n" : "",
    photo.isOnDisk ? "from pathlib import Path\n" : "",
  ];
  const keywords = Object.entries(options).map(([name, value]) => `    ${name}=${inPython(value)},\n`);
  const code = `${imports.join("")}
from openai import OpenAI

client = OpenAI(base_url=${quoted(BASE)}, api_key=${hasKey ? 'os.environ["PTI_API_KEY"]' : '"unused"'})
url = ${photo.isOnDisk ? fileAsUrl : quoted(photo.url)}
content = [
    {"type": "image_url", "image_url": {"url": url, "detail": ${quoted(detail)}}},
    {"type": "text", "text": ${quoted(text)}},
]
response = client.chat.completions.create(
    model=${quoted(model)},
    messages=[{"role": "user", "content": content}],
${keywords.join("")}    extra_body=${inPython(extra)},
)
print(response.choices[0].message.content)
${extra.verify ? "print(response.choices[0].verification)\n" : ""}`;
  return code.trimStart();
}
