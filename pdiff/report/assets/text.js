// Elements and wording. Names only ever reach the page as text nodes.

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const covers = ({ start, end }, time) => start - 0.001 <= time && time <= end + 0.01;
const isAnomaly = (event) => event.kind === "anomaly";
const isFault = (event) => !isAnomaly(event) && event.kind !== "missed";
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function clock(seconds, decimals = 0) {
  const rounded = Number(seconds.toFixed(decimals));
  const [hours, minutes] = [Math.floor(rounded / 3600), Math.floor(rounded / 60) % 60];
  const rest = (rounded % 60).toFixed(decimals).padStart(decimals ? 3 + decimals : 2, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

const length = (seconds) => (seconds < 59.95 ? `${Number(seconds.toFixed(1))}\u00a0s` : clock(seconds));

/** By the recorder's clock, wherever the page is read. */
function timeOfDay({ began, zone }, seconds, withDate = false) {
  const moment = new Date(Date.parse(`${began}Z`) + 1000 * seconds);
  const style = { timeZone: "UTC", timeStyle: "medium", dateStyle: withDate ? "medium" : undefined };
  return `${moment.toLocaleString("en-GB", style)} ${zone ?? ""}`.trim();
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const figure = (score) => (Math.abs(score) >= 100 ? score.toFixed(0) : score.toPrecision(3));

/** A canvas's context, cleared, sharp on any screen, and measured in CSS pixels. */
function surface(canvas, width, height) {
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}
