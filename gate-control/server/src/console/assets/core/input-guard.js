// Ignores presses that were aimed before an element showed what it now shows: the second half of a
// double tap or click, Enter pressed twice, or Enter held down.

// Longer than the usual limit for a double click.
const QUIET_MS = 600;

export class InputGuard {
  #openAt = Infinity;
  #timer;
  #onChange;

  /**
   * @param {HTMLElement} element
   * @param {() => void} onChange Called when it begins to let presses through.
   */
  constructor(element, onChange) {
    this.#onChange = onChange;
    const listen = (type, handler) => element.addEventListener(type, handler, { capture: true });
    // Each early press starts the wait again, so that no run of presses gets through.
    listen("pointerdown", (event) => this.#isEarly(event) && this.#close());
    listen("pointerup", () => this.isOpen || this.reset());
    listen("pointercancel", () => this.isOpen || this.reset());
    listen("click", (event) => this.#isEarly(event) && ignore(event));
    listen("keydown", (event) => {
      if (event.key !== "Enter") return;
      if (event.repeat || this.#isEarly(event)) ignore(event);
      if (!this.isOpen) this.reset();
    });
    // Whoever types here has seen it.
    listen("input", ({ target }) => !this.isOpen && target.value.trim() && this.#open());
    this.reset();
  }

  get isOpen() {
    return this.#openAt < Infinity;
  }

  /** Call when the element's controls have changed. */
  reset() {
    this.#close();
    this.#timer = setTimeout(() => this.#open(), QUIET_MS);
  }

  // By when it was made, since a busy page can be handed a press late.
  #isEarly(event) {
    return event.timeStamp < this.#openAt;
  }

  #close() {
    clearTimeout(this.#timer);
    this.#openAt = Infinity;
  }

  #open() {
    clearTimeout(this.#timer);
    this.#openAt = performance.now();
    this.#onChange();
  }
}

function ignore(event) {
  event.preventDefault();
  event.stopPropagation();
}
