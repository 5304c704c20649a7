// What the page shows, and how that follows the server. It shows an action only once that is saved.

import { Cloud } from "./cloud.js";
import { classOf } from "./colours.js";
import { element, made, showChosen, showClasses, showLegend } from "./panel.js";
import { savePicture } from "./picture.js";
import { Pointer } from "./pointer.js";
import { DOT_FLOATS, ask, packed } from "./server.js";

/** @typedef {import("./server.js").State} State */
/** @typedef {import("./server.js").Triple} Triple */

export const TOOLS = ["click", "brush", "lasso"];
// While the user is asked for a point's class, nothing may show the page's own answer.
const NEUTRAL_MODES = ["intensity", "height"];
const MAX_CUT = 8;

export class Page {
  tool = "click";
  mode = "class";
  /** @type {number | null} */
  chosen = null;
  /** @type {Set<number>} */
  hidden = new Set();
  /** @type {import("./server.js").Question | null} */
  question = null;
  /** @type {Triple | null} */
  #ring = null; // the place that has been flown to
  /** @type {Triple[]} */
  #visited = [];
  #queue = Promise.resolve();
  #pending = 0;
  #hovering = { wanted: -1, isAsking: false };

  /** @param {State} state */
  constructor(state) {
    this.state = state;
    this.overlay = element("overlay", HTMLCanvasElement);
    this.cloud = new Cloud(element("cloud", HTMLCanvasElement), () => this.#drawOverlay());
    this.pointer = new Pointer(this.overlay, this.cloud, {
      tool: () => (this.state.editing && !this.question ? this.tool : null),
      hover: (dot) => this.#hover(dot),
      click: (dot) => this.#label({ do: "click", dot }),
      paint: (dots) => {
        const mask = new Uint8Array(this.cloud.count);
        for (const dot of dots) mask[dot] = 1;
        this.cloud.mark(dots);
        this.#label({ do: "paint", dots: packed(mask) });
      },
    });
  }

  /**
   * Do some work after all that has been asked for before, and show any error of it.
   * @param {() => Promise<void>} work
   */
  inTurn(work) {
    document.body.ariaBusy = String(++this.#pending > 0);
    this.#queue = this.#queue
      .then(work)
      .catch((error) => {
        this.cloud.mark([]);
        tell(error.message, true);
      })
      .finally(() => (document.body.ariaBusy = String(--this.#pending > 0)));
  }

  /**
   * Go to a place, which is worked out once all before it is done.
   * @param {(state: State) => import("./server.js").Place} placeAfter
   */
  go(placeAfter) {
    this.inTurn(async () => {
      const place = placeAfter(this.state);
      if (place.tile !== this.state.tile) tell("Opening the tile …");
      else if (place.frame === this.state.frame && this.cloud.count) return;
      await this.#show(await (await ask("state", place)).json());
    });
  }

  /** @param {object} action */
  act(action) {
    this.inTurn(() => this.#send(action, this.state));
  }

  /**
   * @param {object} action
   * @param {import("./server.js").Place} place
   */
  async #send(action, place) {
    const known = new Set(this.state.classes.map(({ id }) => id));
    await this.#show(await (await ask("act", place, action)).json());
    const added = this.state.classes.find(({ id }) => !known.has(id));
    if (added && !this.question) this.choose(added.id);
    if (this.question) await this.#ask();
  }

  /** @param {object} action Its dots are of the place that is shown now. */
  #label(action) {
    const [place, id] = [this.state, this.chosen];
    this.#ring = null;
    if (id === null) tell("Choose a class first, by its key or in the list.", true);
    else this.inTurn(() => this.#send({ ...action, id }, place));
  }

  /** @param {State} state */
  async #show(state) {
    const { cloud } = this;
    const isNewTile = state.tile !== this.state.tile || !cloud.count;
    const bytes = async (/** @type {string} */ path) => (await ask(path, state)).arrayBuffer();
    const dots = isNewTile || state.frame !== this.state.frame ? await bytes("dots") : null;
    cloud.labels = new Uint8Array(await bytes("colours"));
    if (dots) cloud.setDots(new Float32Array(dots));
    this.state = state;
    cloud.isMerged = state.frame === null;
    if (isNewTile) {
      [this.question, this.#ring, this.#visited] = [null, null, []];
      cloud.camera.fit(cloud.dots, DOT_FLOATS, state.path);
    }
    if (!state.classes.some(({ id }) => id === this.chosen)) this.chosen = null;
    this.update();
  }

  /** The modes that may be shown now. */
  get modes() {
    return this.question ? NEUTRAL_MODES : this.state.modes;
  }

  /** Bring the dots and all controls in line with the state. */
  update() {
    const { state, cloud, question } = this;
    const { editing, classes, frame, names } = state;
    const slider = element("cut", HTMLInputElement).valueAsNumber;
    const cut = slider < 1 ? 0.2 + MAX_CUT * slider ** 2 : Infinity;
    const mode = this.modes.includes(this.mode) ? this.mode : this.modes[0];
    cloud.keyhole = question?.xyz ?? null;
    cloud.recolour(mode, classes, question ? new Set() : this.hidden, cut);
    showLegend(cloud.legend);
    showClasses({
      classes,
      shares: cloud.shares(classes.length),
      chosen: question ? null : this.chosen,
      hidden: this.hidden,
      choose: (id) => this.choose(id),
      hide: (id) => this.hide(id),
      rename: editing && !question ? (id, name) => this.act({ do: "class", id, name }) : null,
    });

    const text = (/** @type {string} */ id, /** @type {string} */ textContent) =>
      Object.assign(element(id, HTMLElement), { textContent });
    const button = (/** @type {string} */ id) => element(id, HTMLButtonElement);
    document.body.classList.toggle("can-edit", Boolean(editing));
    document.title = `${state.title} – rangeseg`;
    text(
      "title",
      frame === null ? state.title : `${state.title}: ${names[frame - state.firstFrame]}`,
    );
    text("cut-text", cut < Infinity ? `Below ${cut.toFixed(1)} m` : "All heights");
    text("tile", `Tile ${state.tile + 1} of ${state.tiles}`);
    const score = editing?.accuracy || "Not checked yet";
    text("accuracy", question ? "" : `Clicks and strokes: ${editing?.marks}. ${score}.`);
    const options = this.modes.map((name) =>
      made("option", { text: name, selected: name === mode }),
    );
    element("mode", HTMLSelectElement).replaceChildren(...options);
    element("single", HTMLInputElement).checked = frame !== null;
    element("frame", HTMLInputElement).max = String(names.length - 1);
    if (frame !== null) element("frame", HTMLInputElement).valueAsNumber = frame - state.firstFrame;
    element("tiles", HTMLElement).hidden = state.tiles === 1;
    for (const tool of TOOLS) button(tool).ariaPressed = String(tool === this.tool && !question);
    button("check").ariaPressed = String(Boolean(question));
    button("undo").disabled = !editing?.canUndo;
    button("redo").disabled = !editing?.canRedo;
    button("previous-tile").disabled = state.tile === 0;
    button("next-tile").disabled = state.tile === state.tiles - 1;
    this.#hint(-1);
    this.pointer.hover();
  }

  /** @param {number} dot The one under the pointer, or -1. */
  #hint(dot) {
    const { classes, editing } = this.state;
    if (this.question) {
      const keys = "Press its key, or Space if you cannot tell. F shows its frame, and K ends.";
      return tell(`Random point ${this.question.number + 1}: what is in the ring? ${keys}`);
    }
    const chosen = classes.find(({ id }) => id === this.chosen)?.name;
    const here = dot < 0 ? "" : (classes[classOf(this.cloud.labels, dot)]?.name ?? "no label");
    if (!editing) tell(here);
    else if (!chosen) tell(here || "Choose a class by its key, and click on what should have it.");
    else tell(here && here !== chosen ? `${here} → ${chosen}` : here);
  }

  /** @param {number} id The class to label with, or the answer to the question. */
  choose(id) {
    if (this.question) return this.answer(id);
    this.chosen = id;
    this.cloud.marking = this.state.classes.find((entry) => entry.id === id)?.colour ?? [0, 0, 0];
    showChosen(id);
    this.#hint(this.pointer.dot);
    this.cloud.redraw();
  }

  /** @param {number} id */
  hide(id) {
    if (!this.hidden.delete(id)) this.hidden.add(id);
    this.update();
  }

  /**
   * Mark what a click on a dot would take. Only the latest dot is asked about.
   * @param {number} dot
   */
  async #hover(dot) {
    const hovering = this.#hovering;
    const takes = dot >= 0 && this.state.editing && !this.question && this.tool === "click";
    if (dot >= 0) this.#hint(dot);
    hovering.wanted = takes ? dot : -1;
    if (!takes) return this.cloud.mark([]);
    if (hovering.isAsking) return;
    hovering.isAsking = true;
    const state = this.state;
    const request = ask("taken", { ...state, dot, id: this.chosen }).then((response) =>
      response.arrayBuffer(),
    );
    const dots = new Uint32Array(await request.catch(() => new ArrayBuffer(0)));
    hovering.isAsking = false;
    if (hovering.wanted === dot && state === this.state) this.cloud.mark(dots);
    else if (hovering.wanted >= 0) this.#hover(hovering.wanted);
  }

  /**
   * Centre the view on a place, and draw a ring round it.
   * @param {Triple} place
   */
  #flyTo(place) {
    this.#ring = place;
    Object.assign(this.cloud.camera, { target: [...place], distance: 20 });
    this.cloud.redraw();
  }

  flyToDoubt() {
    if (this.question) return;
    const isNew = (/** @type {Triple} */ [x, y, z]) =>
      this.#visited.every((seen) => Math.hypot(seen[0] - x, seen[1] - y, seen[2] - z) > 4);
    const places = this.state.editing?.doubtful ?? [];
    if (!places.some(isNew)) this.#visited = [];
    const place = places.find(isNew);
    if (!place) return;
    this.#visited.push(place);
    this.#flyTo(place);
  }

  /** Begin or end the questions about random points. */
  toggleChecking() {
    this.inTurn(async () => {
      if (!this.question) return this.#ask();
      this.question = this.#ring = null;
      this.update();
    });
  }

  async #ask() {
    /** @type {import("./server.js").Question} */
    const question = await (await ask("question", this.state)).json();
    const { tile, frame } = this.state;
    this.question = question;
    this.#flyTo(question.xyz);
    // From where the sensor saw it, little can be in its way.
    const [[x, y], [fromX, fromY]] = [
      question.xyz,
      this.state.path[question.frame - this.state.firstFrame],
    ];
    Object.assign(this.cloud.camera, { heading: Math.atan2(y - fromY, x - fromX), pitch: 0.55 });
    if (frame === null || frame === question.frame) this.update();
    else await this.#show(await (await ask("state", { tile, frame: question.frame })).json());
  }

  /** @param {number | null} id */
  answer(id) {
    if (this.question) this.act({ do: "answer", id, question: this.question.number });
  }

  savePicture() {
    const { classes, title } = this.state;
    const shares = this.cloud.shares(classes.length);
    const shown = classes.filter(({ id }, place) => shares[place] && !this.hidden.has(id));
    savePicture(this.cloud, this.cloud.legend.length ? this.cloud.legend : shown, title);
  }

  #drawOverlay() {
    const { width, height } = this.cloud.screen;
    Object.assign(this.overlay, {
      width: width * devicePixelRatio,
      height: height * devicePixelRatio,
    });
    const pen = /** @type {CanvasRenderingContext2D} */ (this.overlay.getContext("2d"));
    pen.scale(devicePixelRatio, devicePixelRatio);
    this.pointer.outline(pen);
    const [x, y, depth] = this.#ring
      ? this.cloud.camera.project(this.#ring, 3, { width, height })
      : [];
    for (const radius of depth > 0 ? [2, 16] : []) {
      pen.moveTo(x + radius, y);
      pen.arc(x, y, radius, 0, 2 * Math.PI);
    }
    // A dark line in a white one shows on any colour.
    Object.assign(pen, { strokeStyle: "white", lineWidth: 5 }).stroke();
    Object.assign(pen, { strokeStyle: this.question ? "#e11" : "black", lineWidth: 2 }).stroke();
  }
}

/**
 * Show a line at the top of the cloud.
 * @param {string} text
 * @param {boolean} isError
 */
export function tell(text, isError = false) {
  const message = element("message", HTMLElement);
  // An error stays long enough to be read, although the pointer moves on.
  if (!isError && performance.now() < Number(message.dataset.until)) return;
  message.dataset.until = String(isError ? performance.now() + 4000 : 0);
  Object.assign(message, { textContent: text, className: isError ? "error" : "" });
}
