// A camera that circles a target. Lengths are in metres, and places on the screen in CSS pixels.

/** @typedef {import("./server.js").Triple} Triple */

// The screen's height is this share of the distance, and nothing nearer than `NEAR` is drawn.
const VIEW_SHARE = 0.8;
export const NEAR = 0.2;
// From above, the eye is so much higher, so that no roof is behind it.
const ABOVE = 300;

export class Camera {
  /** @type {Triple} */
  target = [0, 0, 0];
  distance = 80;
  heading = 0; // of the view, in radians from the x axis
  pitch = 0.75; // downwards
  isAbove = false; // then it looks straight down, without perspective

  /**
   * The directions of the screen's right and up, and of the view.
   * @returns {[Triple, Triple, Triple]}
   */
  get axes() {
    const pitch = this.isAbove ? Math.PI / 2 : this.pitch;
    const [cos, sin] = [Math.cos(this.heading), Math.sin(this.heading)];
    return [
      [sin, -cos, 0],
      [cos * Math.sin(pitch), sin * Math.sin(pitch), Math.cos(pitch)],
      [cos * Math.cos(pitch), sin * Math.cos(pitch), -Math.sin(pitch)],
    ];
  }

  get targetDepth() {
    return this.distance + (this.isAbove ? ABOVE : 0);
  }

  /** The rows that take a point (x, y, z, 1) to its right, its up, its depth and its divisor. */
  get rows() {
    const [right, up, ahead] = this.axes.map((axis) => [
      ...axis,
      -axis.reduce((sum, value, index) => sum + value * this.target[index], 0),
    ]);
    ahead[3] += this.targetDepth;
    const divisor = this.isAbove ? [0, 0, 0, this.distance] : ahead;
    return [...right, ...up, ...ahead, ...divisor.map((value) => value * VIEW_SHARE)];
  }

  /**
   * Return x, y, the depth and the pixels in a metre for each point, on a screen of that size.
   * @param {ArrayLike<number>} points Each begins with x, y and z.
   * @param {number} stride How many numbers each has.
   * @param {{width: number, height: number}} screen
   */
  project(points, stride, { width, height }) {
    const rows = this.rows;
    const projected = new Float32Array((points.length / stride) * 4);
    for (let from = 0, to = 0; from < points.length; from += stride, to += 4) {
      const x = points[from];
      const y = points[from + 1];
      const z = points[from + 2];
      const scale = height / (rows[12] * x + rows[13] * y + rows[14] * z + rows[15]);
      projected[to] = width / 2 + scale * (rows[0] * x + rows[1] * y + rows[2] * z + rows[3]);
      projected[to + 1] = height / 2 - scale * (rows[4] * x + rows[5] * y + rows[6] * z + rows[7]);
      projected[to + 2] = rows[8] * x + rows[9] * y + rows[10] * z + rows[11];
      projected[to + 3] = scale;
    }
    return projected;
  }

  /**
   * Turn by a drag, whose lengths are shares of the screen's height.
   * @param {number} right
   * @param {number} down
   */
  turn(right, down) {
    this.heading -= 3 * right;
    if (!this.isAbove) this.pitch = Math.min(Math.max(this.pitch + 2 * down, -0.3), 1.55);
  }

  /**
   * Drag the scene along the ground.
   * @param {number} right
   * @param {number} down
   */
  move(right, down) {
    const metres = this.distance * VIEW_SHARE;
    const ahead = (metres * down) / (this.isAbove ? 1 : Math.max(Math.sin(this.pitch), 0.4));
    const [cos, sin] = [Math.cos(this.heading), Math.sin(this.heading)];
    this.target[0] += cos * ahead - sin * metres * right;
    this.target[1] += sin * ahead + cos * metres * right;
  }

  /**
   * Change the distance by a factor, so that a point stays where it is on the screen.
   * @param {number} factor
   * @param {ArrayLike<number>} point
   */
  zoom(factor, point) {
    const share = Math.min(Math.max(this.distance * factor, 1), 1500) / this.distance;
    this.distance *= share;
    this.target.forEach((value, axis) => {
      this.target[axis] = point[axis] + (value - point[axis]) * share;
    });
  }

  /**
   * Look at the bulk of the points, from the side of the sensor's path.
   * @param {Float32Array} points
   * @param {number} stride
   * @param {Triple[]} path
   */
  fit(points, stride, path) {
    const step = stride * Math.ceil(points.length / stride / 5000);
    const [x, y, z] = [0, 1, 2].map((axis) => {
      const values = points.filter((_, index) => index % step === axis).sort();
      const shares = [0.01, 0.1, 0.5, 0.9, 0.99];
      return shares.map((share) => values[Math.floor(share * values.length)] ?? 0);
    });
    this.target = [x[2], y[2], z[1]];
    // A room is shown whole, and a street without its few far returns.
    const [bulk, whole] = [1, 0].map((end) => Math.hypot(x[4 - end] - x[end], y[4 - end] - y[end]));
    this.distance = Math.max(0.75 * bulk, Math.min(whole, 40), 2);
    const [first, last] = [path[0], path[path.length - 1]];
    this.heading = Math.atan2(last[1] - first[1], last[0] - first[0]) + 1;
    this.pitch = 0.75;
  }
}
