// Confirms a write, sends it, and says what is known of its outcome and no more.

import { IS_TOUCH_SCREEN } from "../core/anchor.js";
import { h, patch } from "../core/dom.js";
import { InputGuard } from "../core/input-guard.js";
import { button, notice } from "./basics.js";

// The API takes 1,024 bytes.
const REASON_CHARACTERS = 256;

/**
 * @typedef {object} Question
 * @property {string} title
 * @property {() => any} body What the write will do.
 * @property {string} verb The label of the button that confirms.
 * @property {string} style That button's.
 * @property {string} reasonHint Who will read the reason.
 * @property {string} path
 * @property {object} [fields] Sent along with the form's.
 * @property {(answer: any, repeat: () => void) => any} outcome Shows the answer.
 */

export class WriteDialog {
  /** The API's answer, once there is one. */
  answer = null;
  #context;
  #question;
  #element = h("dialog", { "aria-labelledby": "dialog-title" });
  #guard = new InputGuard(this.#element, () => this.draw());
  #closing = new AbortController();
  #send = null;
  #isSending = false;
  #isInDoubt = false;
  #problem = null;

  /**
   * @param {import("../shell.js").Context} context
   * @param {Question} question
   */
  constructor(context, question) {
    [this.#context, this.#question] = [context, question];
    this.#element.addEventListener("close", () => this.#closed());
    document.body.append(this.#element);
    this.draw();
    this.#element.showModal();
    // A long action must be read from its start, wherever the focus is.
    this.#element.scrollTop = 0;
    this.#guard.reset();
  }

  /** Aborted when it closes. */
  get signal() {
    return this.#closing.signal;
  }

  draw() {
    const close = () => this.#element.close();
    const problem = this.#isInDoubt ? doubt(this.#problem) : refusal(this.#problem);
    const { title, outcome } = this.#question;
    patch(this.#element, [
      // On a touch screen, focus in a field would raise a keyboard over what is being confirmed.
      h("h2", { id: "dialog-title", tabindex: -1, autofocus: IS_TOUCH_SCREEN }, title),
      this.answer
        ? h(
            "div.stack",
            outcome(this.answer, () => this.#attempt()),
            this.#problem && notice("bad", this.#problem.message),
            h("div.buttons", button("Close", close, "primary")),
          )
        : this.#form(problem, close),
    ]);
    for (const control of this.#element.querySelectorAll("button, a")) {
      control.ariaDisabled = this.#guard.isOpen ? null : "true";
    }
  }

  #form(problem, close) {
    const { body, verb, style, reasonHint } = this.#question;
    const reason = { name: "reason", maxlength: REASON_CHARACTERS, autocomplete: "off" };
    const isSent = this.#isSending || this.#isInDoubt;
    const label = this.#isSending ? "Sending…" : this.#isInDoubt ? "Try again" : verb;
    return h(
      "form.stack",
      { onsubmit: (event) => this.#submit(event) },
      body(),
      h(
        "label.field",
        h("span", "Reason ", h("span.hint", `(optional; ${reasonHint})`)),
        h("input", { ...reason, readonly: isSent, autofocus: true }),
      ),
      problem,
      h("div.buttons", button(isSent ? "Close" : "Cancel", close), h(`button.${style}`, label)),
    );
  }

  #submit(event) {
    event.preventDefault();
    if (this.#isSending) return;
    // While in doubt, only the very same request is safe to send.
    if (!this.#isInDoubt) {
      const typed = [...new FormData(event.currentTarget)].filter(([, text]) => text.trim());
      const { path, fields } = this.#question;
      this.#send = this.#context.api.prepare(path, { ...fields, ...Object.fromEntries(typed) });
    }
    this.#attempt();
  }

  async #attempt() {
    if (this.#isSending) return;
    [this.#isSending, this.#problem] = [true, null];
    this.draw();
    try {
      this.answer = await this.#send();
    } catch (problem) {
      this.#problem = problem;
      this.#isInDoubt ||= problem.leavesDoubt;
    }
    this.#isSending = false;
    this.#guard.reset();
    this.draw();
    // Closing does not call a write back, so its outcome is shown all the same.
    if (!this.#element.open) this.#element.showModal();
    if (this.answer) this.#element.querySelector(".buttons button").focus({ preventScroll: true });
    this.#context.refresh();
  }

  #closed() {
    if (this.#isSending || this.#element.open) return;
    this.#closing.abort();
    this.#element.remove();
    // The button that opened it may have gone with the change.
    if (document.activeElement === document.body) {
      document.querySelector("main").focus({ preventScroll: true });
    }
  }
}

export function closeDialogs() {
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
}

function refusal(problem) {
  return problem && notice("bad", h("strong", "Nothing was changed. "), problem.message);
}

function doubt(problem) {
  const advice = " It may or may not have taken effect. Trying again is safe.";
  return problem && notice("bad", h("strong", "Outcome unknown. "), problem.message, advice);
}
