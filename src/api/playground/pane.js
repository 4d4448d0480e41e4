// One of the two answers: its stream, its text, its objects and its timing.

import { drawAnswer, drawObjects } from "./marks.js";
import { streamChat } from "./server.js";

export class Pane {
  #content = "";
  /** @type {import("./server.js").Verification} */
  #verification = { objects: [], removed: [] };
  #running = new AbortController();

  /**
   * @param {HTMLElement} section
   * @param {() => void} onChange
   */
  constructor(section, onChange) {
    this.section = section;
    this.onChange = onChange;
    const [timing, answer, error] = section.querySelectorAll("p");
    this.timing = timing;
    this.answer = answer;
    this.error = error;
  }

  /** Some models begin with a space. */
  get text() {
    return this.#content.trimStart();
  }

  /**
   * Cancels the answer that is still running.
   * @param {object} request
   */
  async ask(request) {
    this.#running.abort();
    const { signal } = (this.#running = new AbortController());
    const started = performance.now();
    let [first, ending] = [0, ""];
    this.#content = this.error.textContent = "";
    this.#verification = { objects: [], removed: [] };
    this.timing.textContent = "Reading the photo…";
    this.section.ariaBusy = "true";
    this.onChange();
    try {
      for await (const { choices, usage } of streamChat(request, signal)) {
        if (signal.aborted) return;
        const [seconds, choice] = [(performance.now() - started) / 1000, choices?.[0]];
        if (choice?.delta.content || choice?.verification || choice?.finish_reason) first ||= seconds;
        if (choice?.finish_reason === "length") ending = ", cut at the limit";
        if (!first) continue;
        this.#content += choice?.delta.content ?? "";
        this.#verification.objects.push(...(choice?.verification?.objects ?? []));
        this.#verification.removed.push(...(choice?.verification?.removed ?? []));
        const rest = usage
          ? `${usage.completion_tokens} tokens in ${seconds.toFixed(1)} s${ending}. ` +
            `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens were cached.`
          : "";
        this.timing.textContent = `First token in ${first.toFixed(2)} s. ${rest}`;
        this.onChange();
      }
    } catch (error) {
      if (signal.aborted) return;
      this.timing.textContent = "";
      this.error.textContent = /** @type {Error} */ (error).message;
    }
    this.section.ariaBusy = "false";
  }

  /** @param {import("./diff.js").Run[]} runs */
  show(runs) {
    const trimmed = this.#content.length - this.text.length;
    const objects = this.#verification.objects.map((own) => ({ ...own, start: own.start - trimmed, end: own.end - trimmed }));
    this.answer.replaceChildren(...drawAnswer(runs, objects));
    this.section.querySelector(".objects")?.replaceChildren(...drawObjects(this.#verification));
  }
}
