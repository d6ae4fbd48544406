// Numbers and times, in words.

const EXACT = new Intl.NumberFormat("en");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
  ["s", 1000],
];

export const count = (number) => EXACT.format(number);
export const compact = (number) => COMPACT.format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Tokens as people type them: `5000`, `5,000`, `5k` or `1.5M`. */
export function parseTokens(label, text) {
  const [, digits, fraction = "", unit] =
    /^(\d+|\d{1,3}(?:[, _]\d{3})+)(?:\.(\d{1,2})(?= ?[kmb]))? ?([kmb]?)$/i.exec(text.trim()) ?? [];
  const zeros = { "": 0, k: 3, m: 6, b: 9 }[unit?.toLowerCase()];
  const tokens = digits && Number(digits.replaceAll(/\D/g, "") + fraction.padEnd(zeros, "0"));
  if (Number.isSafeInteger(tokens)) return tokens;
  throw new Error(`${label} needs a whole number of tokens, such as 50000, 50k or 1.5M.`);
}

/** `review_due` as `Review due`. */
export function words(name) {
  return name[0].toUpperCase() + name.slice(1).replaceAll(/[_-]/g, " ");
}

/** To three figures. */
export function latency(us) {
  if (us < 1000) return `${SHORT.format(us)} µs`;
  return us < 1e6 ? `${SHORT.format(us / 1000)} ms` : `${SHORT.format(us / 1e6)} s`;
}

/** In the largest unit of which there are two. */
export function duration(ms) {
  const [unit, size] = UNITS.find(([, size]) => ms >= 2 * size) ?? ["ms", 1];
  return `${count(Math.round(ms / size))} ${unit}`;
}

export function relative(time) {
  const ms = new Date(time) - Date.now();
  if (Math.abs(ms) < 2000) return "now";
  return ms > 0 ? `in ${duration(ms)}` : `${duration(-ms)} ago`;
}

/** Local, as are all times but a tooltip's. */
export function clockTime(time) {
  return new Date(time).toTimeString().slice(0, 8);
}

export function dateTime(time) {
  const date = new Date(time);
  const day = [date.getFullYear(), date.getMonth() + 1, date.getDate()];
  return `${day.map((part) => String(part).padStart(2, "0")).join("-")} ${clockTime(date)}`;
}
