// The mouse on the cloud: moving the camera, and the click, the brush and the lasso.

/** @typedef {import("./cloud.js").Pixel} Pixel */
/**
 * @typedef {object} Editor What the tools act on.
 * @property {() => string | null} tool The one in use, or null if nothing can be labelled now.
 * @property {(dot: number) => void} hover
 * @property {(dot: number) => void} click
 * @property {(dots: number[]) => void} paint
 */

// In CSS pixels. A press that moves less is a click.
const STILL = 4;

export class Pointer {
  brushPixels = 18;
  /** @type {Pixel | null} */
  at = null;
  /** @type {{does: string, way: Pixel[], painted: Set<number>, hasMoved: boolean} | null} */
  #drag = null;

  /**
   * @param {HTMLCanvasElement} overlay It lies on the cloud, and shows the tools.
   * @param {import("./cloud.js").Cloud} cloud
   * @param {Editor} editor
   */
  constructor(overlay, cloud, editor) {
    this.cloud = cloud;
    this.editor = editor;
    overlay.addEventListener("contextmenu", (event) => event.preventDefault());
    overlay.addEventListener("pointerdown", (event) => {
      overlay.setPointerCapture(event.pointerId);
      this.#press(event);
    });
    overlay.addEventListener("pointermove", (event) => this.#move([event.offsetX, event.offsetY]));
    overlay.addEventListener("pointerup", () => this.#release());
    overlay.addEventListener("pointercancel", () => this.cancel());
    overlay.addEventListener("pointerleave", () => {
      this.at = null;
      this.cancel();
    });
    overlay.addEventListener("wheel", (event) => this.#zoom(event), { passive: false });
  }

  /** The dot under the pointer, or -1. */
  get dot() {
    return this.at ? this.cloud.dotAt(this.at) : -1;
  }

  /** Drop a stroke or a loop that has been begun. */
  cancel() {
    this.#drag = null;
    this.editor.hover(-1);
    this.cloud.redraw();
  }

  /** @param {PointerEvent} event */
  #press(event) {
    const tool = event.button === 0 && !event.shiftKey && this.editor.tool();
    const does = tool || (event.button === 2 ? "move" : "turn");
    this.at = [event.offsetX, event.offsetY];
    this.#drag = { does, way: [this.at], painted: new Set(), hasMoved: false };
    this.#move(this.at);
  }

  /** @param {Pixel} to */
  #move(to) {
    const [drag, from, cloud] = [this.#drag, this.at ?? to, this.cloud];
    const [right, down] = [0, 1].map((axis) => (to[axis] - from[axis]) / cloud.screen.height);
    this.at = to;
    if (!drag) return this.hover();
    drag.hasMoved ||= Math.hypot(to[0] - drag.way[0][0], to[1] - drag.way[0][1]) > STILL;
    drag.way.push(to);
    if (drag.does === "brush") {
      // A quick stroke reports few places, so the way between them is painted too.
      const steps = Math.ceil((Math.hypot(right, down) * cloud.screen.height) / this.brushPixels);
      for (let step = 0; step < Math.max(steps, 1); step++) {
        const back = (step / Math.max(steps, 1)) * cloud.screen.height;
        const centre = cloud.dotAt([to[0] - right * back, to[1] - down * back]);
        if (centre < 0) continue;
        for (const dot of cloud.dotsAround(centre, this.brushPixels)) drag.painted.add(dot);
      }
      cloud.mark([...drag.painted]);
    } else if (drag.does === "move") cloud.camera.move(right, down);
    else if (drag.does !== "lasso" && drag.hasMoved) cloud.camera.turn(right, down);
    cloud.redraw();
  }

  /** Show what the tool would take at the pointer. */
  hover() {
    if (this.#drag) return;
    const [tool, dot] = [this.editor.tool(), this.dot];
    this.editor.hover(dot);
    if (tool === "brush" && dot >= 0) this.cloud.mark(this.cloud.dotsAround(dot, this.brushPixels));
    if (tool === "brush") this.cloud.redraw();
  }

  #release() {
    const drag = this.#drag;
    this.#drag = null;
    if (drag?.does === "click" && !drag.hasMoved && this.dot >= 0) this.editor.click(this.dot);
    const dots =
      drag?.does === "lasso" ? this.cloud.dotsInside(drag.way) : [...(drag?.painted ?? [])];
    if (dots.length) this.editor.paint(dots);
    this.cloud.redraw();
  }

  /** @param {WheelEvent} event */
  #zoom(event) {
    event.preventDefault();
    const { cloud, dot } = this;
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    cloud.camera.zoom(
      Math.exp(pixels / 700),
      dot < 0 ? [...cloud.camera.target] : cloud.placeOf(dot),
    );
    cloud.redraw();
  }

  /**
   * Draw the outline of the brush, or the lasso's loop.
   * @param {CanvasRenderingContext2D} pen
   */
  outline(pen) {
    if (this.#drag?.does === "lasso") {
      this.#drag.way.forEach(([x, y]) => pen.lineTo(x, y));
      pen.closePath();
    } else if (this.at && this.editor.tool() === "brush") {
      pen.arc(...this.at, this.brushPixels, 0, 2 * Math.PI);
    }
  }
}
