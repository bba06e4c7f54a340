// Light and dark, and the style sheet's colours for what is drawn on a canvas.

import { button, el } from "./dom.js";

export const PLOT_FONT = "12px system-ui, sans-serif";
/** From no time to the most. The lightness changes all along, so that the hues need not be told apart. */
const RAMPS = {
  light: ["#eef2f7", "#fbdf9d", "#f39b4b", "#c2424f", "#531a63"],
  dark: ["#222a37", "#552b74", "#b8446c", "#f58b47", "#fdeaa6"],
};

/** The eye tells no more apart. */
const RAMP_LEVELS = 64;

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
/** @type {Map<string, string>} */
const knownColours = new Map();

function isDark() {
  const chosen = document.documentElement.style.colorScheme;
  return chosen ? chosen === "dark" : prefersDark.matches;
}

/** @param {string} name that of a variable of the style sheet */
export function colour(name) {
  let known = knownColours.get(name);
  if (!known) {
    const probe = document.body.appendChild(el("i", { style: `color: var(--${name}, var(--other))` }));
    known = getComputedStyle(probe).color;
    probe.remove();
    knownColours.set(name, known);
  }
  return known;
}

export function rampStops() {
  return isDark() ? RAMPS.dark : RAMPS.light;
}

/** A function from a share between 0 and 1 to its colour. */
export function ramp() {
  const colours = Array.from({ length: RAMP_LEVELS + 1 }, (_, level) => rampColour(level / RAMP_LEVELS));
  return (/** @type {number} */ share) => colours[Math.round(Math.min(Math.max(share, 0), 1) * RAMP_LEVELS)];
}

/** @param {number} share */
function rampColour(share) {
  const stops = rampStops();
  const place = share * (stops.length - 1);
  const below = Math.min(Math.floor(place), stops.length - 2);
  const channels = [1, 3, 5].map((start) => {
    const [from, to] = [stops[below], stops[below + 1]].map((hex) => Number.parseInt(hex.slice(start, start + 2), 16));
    return Math.round(from + (to - from) * (place - below));
  });
  return `rgb(${channels.join(" ")})`;
}

/** The colour of text on the ramp. @param {number} share */
export function inkOnRamp(share) {
  return share > 0.62 === isDark() ? "#14181f" : "#fff";
}

/** @param {() => void} redraw */
export function themeButton(redraw) {
  const label = () => (isDark() ? "Light" : "Dark");
  const toggle = button(label(), () => {
    document.documentElement.style.colorScheme = isDark() ? "light" : "dark";
    changed();
  });
  function changed() {
    toggle.textContent = label();
    knownColours.clear();
    redraw();
  }
  prefersDark.addEventListener("change", changed);
  return toggle;
}
