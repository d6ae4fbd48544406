// The public API. /v1/openapi.json defines each route and field.

const READ_TIMEOUT_MS = 10_000;
const WRITE_TIMEOUT_MS = 20_000;
// A browser opens six connections to a host. Reads leave some free, so a stop never queues.
const CONCURRENT_READS = 4;

/** A refusal, with the API's code, or `unreachable` when the API did not answer. */
export class Problem extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }

  /** Whether a write that ended like this may have taken effect. */
  get leavesDoubt() {
    return this.code === "unreachable" || this.code === "outcome_unknown";
  }
}

export class Api {
  #token;
  #reading = 0;
  #waiting = [];

  /** @param {string} token */
  constructor(token) {
    this.#token = token;
  }

  /**
   * @param {string} path Below `/v1/`.
   * @param {object} [query] Nulls and empty strings are left out.
   * @param {AbortSignal} [signal]
   */
  async read(path, query = {}, signal = undefined, timeoutMs = READ_TIMEOUT_MS) {
    if (this.#reading < CONCURRENT_READS) this.#reading += 1;
    else await new Promise((resolve) => this.#waiting.push(resolve));
    try {
      return await this.#send(path + queryString(query), { signal }, timeoutMs);
    } finally {
      const next = this.#waiting.shift();
      if (next) next();
      else this.#reading -= 1;
    }
  }

  /** What a write would reach. */
  preview(path, signal) {
    const body = JSON.stringify({ dry_run: true });
    return this.#send(path, { method: "POST", body, signal }, READ_TIMEOUT_MS);
  }

  /** Returns a function that sends the write. However often it is called, it takes effect once. */
  prepare(path, fields) {
    const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
    const request = { method: "POST", body: JSON.stringify(fields), headers };
    return () => this.#send(path, request, WRITE_TIMEOUT_MS);
  }

  async #send(path, request, timeoutMs) {
    const headers = {
      ...request.headers,
      Authorization: `Bearer ${this.#token}`,
      "Content-Type": "application/json",
    };
    const signal = AbortSignal.any([AbortSignal.timeout(timeoutMs), request.signal ?? []].flat());
    let response, answer;
    try {
      response = await fetch(`v1/${path}`, { ...request, headers, signal, cache: "no-store" });
      answer = JSON.parse(await response.text(), keepLargeIntegers);
    } catch {
      request.signal?.throwIfAborted();
    }
    if (answer && response.ok) return answer;
    if (answer?.error?.code) throw new Problem(answer.error.code, sentence(answer.error.message));
    throw new Problem("unreachable", "The control plane is not answering.");
  }
}

// A double would show an approver another id than the one that is bound.
function keepLargeIntegers(_key, value, context) {
  if (!Number.isInteger(value) || Number.isSafeInteger(value)) return value;
  return JSON.rawJSON?.(context.source) ?? `about ${value}: this browser cannot show it exactly`;
}

/** With its `?`, unless it is empty. */
export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

// A message can open with a name, whose case matters.
function sentence(message) {
  return `${message.replace(/^(the|there|an?|this|no|only|cannot) /, capital)}.`;
}

function capital(word) {
  return word[0].toUpperCase() + word.slice(1);
}
