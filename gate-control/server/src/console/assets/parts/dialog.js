// Confirms a write, sends it, and says what is known of its outcome and no more.

import { IS_TOUCH_SCREEN } from "../core/anchor.js";
import { h, patch } from "../core/dom.js";
import { plural } from "../core/format.js";
import { InputGuard } from "../core/input-guard.js";
import { rest } from "../core/live.js";
import { button, notice } from "./basics.js";

// The API's limit.
const REASON_BYTES = 1024;
const FOLLOW_PERIOD_MS = 500;

/**
 * @typedef {object} Question
 * @property {string} title
 * @property {() => any} body What the write will do.
 * @property {string} verb The label of the button that confirms.
 * @property {string} style That button's.
 * @property {string} reasonHint Who will read the reason.
 * @property {string} path
 * @property {(typed: object) => object | Promise<object>} [fields] Makes the body from what was
 *   typed, besides the reason. It may throw, to refuse.
 * @property {(answer: any) => any} outcome Shows the answer.
 * @property {(dialog: WriteDialog) => Promise<void>} [follow] Called while it is open, to read again.
 * @property {() => any} [settled] What to show in place of the form, once there is nothing to ask.
 * @property {(answer: any) => void} [onClose]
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
  #wasSettled = false;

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
    if (question.follow) this.#follow();
  }

  /** Aborted when it closes. */
  get signal() {
    return this.#closing.signal;
  }

  draw() {
    const close = () => this.#element.close();
    const { title, outcome, settled } = this.#question;
    const result = this.answer ? outcome(this.answer) : !this.#isSending && settled?.();
    if (Boolean(result) !== this.#wasSettled) this.#guard.reset();
    this.#wasSettled = Boolean(result);
    patch(this.#element, [
      // On a touch screen, focus in a field would raise a keyboard over what is being confirmed.
      h("h2", { id: "dialog-title", tabindex: -1, autofocus: IS_TOUCH_SCREEN }, title),
      result
        ? h("div.stack", result, h("div.buttons", button("Close", close, "primary")))
        : this.#form(close),
    ]);
    // Trying again sends what was sent before, so the form must go on showing that.
    for (const input of this.#element.querySelectorAll("input")) {
      input.readOnly = this.#isSending || this.#isInDoubt;
    }
    for (const control of this.#element.querySelectorAll("button, a")) {
      control.ariaDisabled = this.#guard.isOpen ? null : "true";
    }
  }

  #form(close) {
    const { body, verb, style, reasonHint } = this.#question;
    const reason = { name: "reason", autocomplete: "off", oninput: () => this.draw() };
    const problem = this.#isInDoubt ? doubt(this.#problem) : refusal(this.#problem);
    const isSent = this.#isSending || this.#isInDoubt;
    const label = this.#isSending ? "Sending…" : this.#isInDoubt ? "Try again" : verb;
    return h(
      "form.stack",
      { onsubmit: (event) => this.#submit(event) },
      body(),
      h(
        "label.field",
        h("span", "Reason ", h("span.hint", `(optional; ${reasonHint})`)),
        h("input", { ...reason, autofocus: true }),
      ),
      this.#excess() > 0 &&
        notice("bad", `The reason is ${plural(this.#excess(), "byte")} too long. Shorten it.`),
      problem,
      h("div.buttons", button(isSent ? "Close" : "Cancel", close), h(`button.${style}`, label)),
    );
  }

  #excess() {
    const reason = this.#element.querySelector("[name=reason]")?.value.trim() ?? "";
    return new TextEncoder().encode(reason).length - REASON_BYTES;
  }

  async #follow() {
    while (!this.signal.aborted) {
      // The page's banner tells of an outage.
      await this.#question.follow(this).catch(() => null);
      if (!this.signal.aborted) this.draw();
      await rest(FOLLOW_PERIOD_MS);
    }
  }

  async #prepare({ reason, ...typed }) {
    const { path, fields = (same) => same } = this.#question;
    return this.#context.api.prepare(path, { ...(await fields(typed)), reason: reason || null });
  }

  async #submit(event) {
    event.preventDefault();
    if (this.#isSending || this.#excess() > 0) return;
    const typed = [...new FormData(event.currentTarget)].map(([name, text]) => [name, text.trim()]);
    [this.#isSending, this.#problem] = [true, null];
    this.draw();
    try {
      // While in doubt, only the very same request is safe to send.
      if (!this.#isInDoubt) this.#send = null;
      this.#send ??= await this.#prepare(Object.fromEntries(typed));
      this.answer = await this.#send();
    } catch (problem) {
      this.#problem = problem;
      this.#isInDoubt ||= Boolean(this.#send && problem.leavesDoubt);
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
      document.querySelector("main")?.focus({ preventScroll: true });
    }
    this.#question.onClose?.(this.answer);
  }
}

export function field(label, attributes, hint) {
  const input = h("input", { autocapitalize: "off", autocomplete: "off", ...attributes });
  return h("label.field", h("span", label, hint && h("span.hint", ` (${hint})`)), input);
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
