// The dots on the screen: which are shown in which colour, and which lie under the pointer.

import { Camera, NEAR } from "./camera.js";
import { classOf, colouring } from "./colours.js";
import { HIDDEN, LARGEST, MARKED, Renderer, SHOWN } from "./renderer.js";
import { DOT_FLOATS } from "./server.js";

/** @typedef {[number, number]} Pixel */

// In CSS pixels. The pointer takes a dot that is at most so far from it.
const REACH = 12;

export class Cloud {
  camera = new Camera();
  dots = new Float32Array();
  labels = new Uint8Array();
  colours = new Uint8Array();
  /** @type {import("./colours.js").Legend} */
  legend = [];
  size = 1; // of the dots, as the user has set it
  isMerged = true;
  /** @type {number[] | null} A point that nothing in front of it may cover. */
  keyhole = null;
  marking = [0, 0, 0]; // the colour of marked dots, before it is lightened
  /** @type {ArrayLike<number>} */
  #marked = [];
  #projection = { key: "", values: new Float32Array() };
  #isDue = false;

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {() => void} onDrawn
   */
  constructor(canvas, onDrawn) {
    this.canvas = canvas;
    this.onDrawn = onDrawn;
    this.renderer = new Renderer(canvas);
  }

  get count() {
    return this.dots.length / DOT_FLOATS;
  }

  /** A dot's width. Voxels close up to a surface, and a frame's points stay apart. */
  get metres() {
    return this.size * (this.isMerged ? 0.17 : 0.05);
  }

  get screen() {
    return { width: this.canvas.clientWidth, height: this.canvas.clientHeight };
  }

  /** @param {Float32Array<ArrayBuffer>} dots */
  setDots(dots) {
    this.dots = dots;
    this.#projection.key = "";
    this.renderer.setDots(dots);
  }

  /** @param {number} dot */
  placeOf(dot) {
    return this.dots.subarray(dot * DOT_FLOATS, dot * DOT_FLOATS + 3);
  }

  /**
   * Colour the dots, and hide those of some classes and those above a height.
   * @param {string} mode
   * @param {import("./server.js").ClassEntry[]} classes
   * @param {Set<number>} hiddenIds
   * @param {number} cut
   */
  recolour(mode, classes, hiddenIds, cut) {
    const { of, legend } = colouring(mode, this.dots, this.labels, classes);
    const isHidden = classes.map(({ id }) => hiddenIds.has(id));
    const colours = new Uint8Array(4 * this.count);
    for (let dot = 0; dot < colours.length / 4; dot++) {
      const isCut = this.dots[dot * DOT_FLOATS + 4] > cut;
      const colour = of(dot);
      for (let channel = 0; channel < 3; channel++) colours[4 * dot + channel] = colour[channel];
      colours[4 * dot + 3] = isCut || isHidden[classOf(this.labels, dot)] ? HIDDEN : SHOWN;
    }
    [this.colours, this.legend, this.#marked] = [colours, legend, []];
    this.renderer.setColours(colours);
    this.redraw();
  }

  /**
   * Show these dots, and no others, as about to be labelled.
   * @param {ArrayLike<number>} dots
   */
  mark(dots) {
    if (!dots.length && !this.#marked.length) return;
    for (const [some, alpha] of /** @type {const} */ ([
      [this.#marked, SHOWN],
      [dots, MARKED],
    ])) {
      for (let index = 0; index < some.length; index++) {
        if (this.#isShown(some[index])) this.colours[4 * some[index] + 3] = alpha;
      }
    }
    this.#marked = dots;
    this.renderer.setColours(this.colours);
    this.redraw();
  }

  redraw() {
    if (this.#isDue) return;
    this.#isDue = true;
    requestAnimationFrame(() => {
      this.#isDue = false;
      this.draw(devicePixelRatio);
      this.onDrawn();
    });
  }

  /** @param {number} pixel How many to draw for each CSS pixel. */
  draw(pixel) {
    const { metres, marking, keyhole } = this;
    this.renderer.draw(this.camera, { metres, marking, keyhole, pixel });
  }

  /** @param {number} dot */
  #isShown(dot) {
    return this.colours[4 * dot + 3] > HIDDEN;
  }

  /** Return x, y, the depth and the pixels in a metre of each dot. */
  #projected() {
    const key = JSON.stringify([this.camera, this.screen]);
    if (key !== this.#projection.key) {
      this.#projection = { key, values: this.camera.project(this.dots, DOT_FLOATS, this.screen) };
    }
    return this.#projection.values;
  }

  /**
   * Return the foremost dot that covers a pixel, or else the nearest one to it, or -1.
   * @param {Pixel} pixel
   */
  dotAt([x, y]) {
    const projected = this.#projected();
    let [best, least] = [-1, Infinity];
    for (let at = 0; at < projected.length; at += 4) {
      if (Math.abs(projected[at] - x) > REACH || projected[at + 2] < NEAR) continue;
      const away = Math.hypot(projected[at] - x, projected[at + 1] - y);
      if (away > REACH || !this.#isShown(at / 4)) continue;
      const radius = Math.max(Math.min(this.metres * projected[at + 3], LARGEST) / 2, 2);
      const rank = away <= radius ? projected[at + 2] : 1e6 * away;
      if (rank < least) [best, least] = [at / 4, rank];
    }
    return best;
  }

  /**
   * Return the shown dots in a ball round one, whose radius on the screen is so many pixels.
   * @param {number} centre
   * @param {number} pixels
   */
  dotsAround(centre, pixels) {
    const radius = pixels / this.#projected()[4 * centre + 3];
    const [x, y, z] = this.placeOf(centre);
    const { dots } = this;
    const inside = [];
    for (let dot = 0, at = 0; at < dots.length; dot++, at += DOT_FLOATS) {
      if (Math.abs(dots[at] - x) > radius || !this.#isShown(dot)) continue;
      if (Math.hypot(dots[at] - x, dots[at + 1] - y, dots[at + 2] - z) <= radius) inside.push(dot);
    }
    return inside;
  }

  /**
   * Return the shown dots inside a loop on the screen, however deep they lie.
   * @param {Pixel[]} loop
   */
  dotsInside(loop) {
    const { width, height } = this.screen;
    const stencil = new OffscreenCanvas(width, height).getContext("2d");
    if (!stencil) return [];
    loop.forEach(([x, y]) => stencil.lineTo(x, y));
    stencil.fill();
    const pixels = stencil.getImageData(0, 0, width, height).data;
    const projected = this.#projected();
    const inside = [];
    for (let at = 0; at < projected.length; at += 4) {
      const [x, y] = [Math.floor(projected[at]), Math.floor(projected[at + 1])];
      const isSeen = x >= 0 && x < width && projected[at + 2] >= NEAR && this.#isShown(at / 4);
      if (isSeen && pixels[4 * (y * width + x) + 3] > 127) inside.push(at / 4);
    }
    return inside;
  }

  /**
   * Return the share of the dots that each of so many classes has.
   * @param {number} classes
   */
  shares(classes) {
    const counts = new Float64Array(classes);
    for (let dot = 0; dot < this.count; dot++) counts[classOf(this.labels, dot)] += 1;
    return Array.from(counts, (count) => count / Math.max(this.count, 1));
  }
}
