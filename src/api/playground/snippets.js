// The second answer's request as code. It reads the photo from its file, and the key from the environment.

import { BASE, account } from "./server.js";

/** @typedef {{model: string, question: string, detail: string, tokens: number, pti: object | false, verify: string | false}} Question */

/**
 * @param {Question} asked
 * @param {string} url
 * @returns {object}
 */
export function request({ model, question, detail, tokens, pti, verify }, url) {
  const content = [
    { type: "image_url", image_url: { url, detail } },
    { type: "text", text: question },
  ];
  return { model, messages: [{ role: "user", content }], temperature: 0, max_tokens: tokens, pti, verify };
}

/**
 * @param {string} text
 * @returns {string}
 */
function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

/**
 * @param {Question} asked
 * @param {File} photo
 * @returns {string}
 */
export function curl(asked, photo) {
  // Within a JSON string the quotes would be escaped, so no text can look like this.
  const [before, after] = JSON.stringify(request(asked, "")).split('"url":""');
  const key = account.key ? ' \\\n  -H "Authorization: Bearer $PTI_API_KEY"' : "";
  return `{
  printf %s ${shellQuoted(`${before}"url":"data:${photo.type || "image/jpeg"};base64,`)}
  base64 < ${shellQuoted(photo.name)} | tr -d '\\n'
  printf %s ${shellQuoted(`"${after}`)}
} | curl ${shellQuoted(`${BASE}/chat/completions`)}${key} \\
  -H 'Content-Type: application/json' --data-binary @-
`;
}

/**
 * @param {Question} asked
 * @param {File} photo
 * @returns {string}
 */
export function python({ model, question, detail, tokens, pti, verify }, photo) {
  const quoted = JSON.stringify;
  return `import base64
${account.key ? "import os\n" : ""}from pathlib import Path

from openai import OpenAI

client = OpenAI(base_url=${quoted(BASE)}, api_key=${account.key ? 'os.environ["PTI_API_KEY"]' : '"unused"'})
photo = base64.b64encode(Path(${quoted(photo.name)}).read_bytes()).decode()
url = ${quoted(`data:${photo.type || "image/jpeg"};base64,`)} + photo
content = [
    {"type": "image_url", "image_url": {"url": url, "detail": ${quoted(detail)}}},
    {"type": "text", "text": ${quoted(question)}},
]
response = client.chat.completions.create(
    model=${quoted(model)},
    messages=[{"role": "user", "content": content}],
    temperature=0,
    max_tokens=${tokens},
    extra_body={"pti": ${pti ? quoted(pti) : "False"}, "verify": ${verify ? quoted(verify) : "False"}},
)
print(response.choices[0].message.content)
${verify ? "print(response.choices[0].verification)\n" : ""}`;
}
