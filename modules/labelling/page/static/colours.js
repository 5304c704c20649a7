// What each mode colours a dot by, and its legend.

import { DOT_FLOATS } from "./server.js";

/** @typedef {import("./server.js").Triple} Triple */
/** @typedef {import("./server.js").ClassEntry} ClassEntry */
/** @typedef {{name: string, colour: Triple}[]} Legend */

// The bits of a dot's flags, as scene.py has them.
const [SET_BY_USER, OBSTACLE, SCORED, WRONG] = [1, 2, 4, 8];
/** @type {Record<string, Triple>} */
const NAMED = {
  none: [200, 200, 200],
  calm: [150, 175, 200],
  alarm: [225, 40, 30],
  set: [30, 150, 70],
};
// Viridis, which people with any colour vision can read.
/** @type {Triple[]} */
const RAMP = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];

// The ground is light, so that what stands on it shows.
/** @type {Triple[]} */
const HEIGHTS = [
  [195, 200, 210],
  [245, 170, 60],
  [210, 70, 90],
  [120, 70, 180],
  [40, 50, 130],
];

/**
 * Return 256 colours that lead through the given ones.
 * @param {Triple[]} stops
 */
function gradient(stops) {
  return Array.from({ length: 256 }, (_, step) => {
    const place = (step / 256) * (stops.length - 1);
    const [from, to] = stops.slice(Math.floor(place));
    return from.map((value, channel) => value + (to[channel] - value) * (place % 1));
  });
}
const [VIRIDIS, BY_HEIGHT] = [RAMP, HEIGHTS].map(gradient);
const DOUBT = gradient([NAMED.calm, [250, 210, 80], NAMED.alarm]);

/**
 * Return for each dot the share of all dots, in 255ths, that have a lower intensity.
 * Sensors scale theirs very differently, and this spreads any of them over the colours.
 * @param {Float32Array} dots
 */
function intensityRanks(dots) {
  const step = DOT_FLOATS * Math.ceil(dots.length / DOT_FLOATS / 5000);
  const sample = dots.filter((_, index) => index % step === 3).sort();
  return (/** @type {number} */ dot) => {
    let rank = 0;
    for (let bit = 128; bit; bit >>= 1) {
      if (sample[((rank + bit) * sample.length) >> 8] < dots[dot * DOT_FLOATS + 3]) rank += bit;
    }
    return rank;
  };
}

/**
 * Return the function that gives each dot's colour in a mode, and the mode's legend.
 * @param {string} mode
 * @param {Float32Array} dots
 * @param {Uint8Array} labels Four bytes for each dot: two for its class, its doubt and its flags.
 * @param {ClassEntry[]} classes
 * @returns {{of: (dot: number) => number[], legend: Legend}}
 */
export function colouring(mode, dots, labels, classes) {
  const flags = (/** @type {number} */ dot) => labels[4 * dot + 3];
  const legend = (/** @type {Record<string, number[]>} */ entries) =>
    Object.entries(entries).map(([name, [r, g, b]]) => ({
      name,
      colour: /** @type {Triple} */ ([r, g, b]),
    }));
  switch (mode) {
    case "intensity": {
      const rankOf = intensityRanks(dots);
      return {
        of: (dot) => VIRIDIS[rankOf(dot)],
        legend: legend({ dark: RAMP[0], bright: RAMP[4] }),
      };
    }
    case "height": {
      // The root keeps a kerb visible beside a house.
      const step = (/** @type {number} */ metres) =>
        Math.min(Math.floor(255 * Math.sqrt(Math.max(metres, 0) / 8)), 255);
      return {
        of: (dot) => BY_HEIGHT[step(dots[dot * DOT_FLOATS + 4])],
        legend: legend({
          ground: HEIGHTS[0],
          "0.5 m": HEIGHTS[1],
          "2 m": HEIGHTS[2],
          "8 m": HEIGHTS[4],
        }),
      };
    }
    case "doubt":
      return {
        of: (dot) => (flags(dot) & SET_BY_USER ? NAMED.set : DOUBT[labels[4 * dot + 2]]),
        legend: legend({
          sure: NAMED.calm,
          "in doubt": NAMED.alarm,
          ...(labels.some((byte, index) => index % 4 === 3 && byte & SET_BY_USER)
            ? { "set by you": NAMED.set }
            : {}),
        }),
      };
    case "obstacle":
      return {
        of: (dot) => (flags(dot) & OBSTACLE ? NAMED.alarm : NAMED.calm),
        legend: legend({ "free ground": NAMED.calm, obstacle: NAMED.alarm }),
      };
    case "errors":
      return {
        of: (dot) =>
          flags(dot) & WRONG ? NAMED.alarm : flags(dot) & SCORED ? NAMED.calm : NAMED.none,
        legend: legend({ right: NAMED.calm, wrong: NAMED.alarm, "not scored": NAMED.none }),
      };
    default:
      return { of: (dot) => classes[classOf(labels, dot)]?.colour ?? NAMED.none, legend: [] };
  }
}

/**
 * Return a dot's place in the table of classes. It is beyond that if the dot has none.
 * @param {Uint8Array} labels
 * @param {number} dot
 */
export function classOf(labels, dot) {
  return labels[4 * dot] + 256 * labels[4 * dot + 1];
}

/** @param {number[]} colour */
export function css(colour) {
  return `rgb(${colour.join(" ")})`;
}
