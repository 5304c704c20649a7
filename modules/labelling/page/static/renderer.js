// Draws the dots with WebGL 2, and shades them by their depth so that shapes stand out.

import { NEAR } from "./camera.js";
import { DOT_FLOATS } from "./server.js";

// A dot's alpha says whether it is hidden, shown, or marked as about to be labelled.
export const [HIDDEN, SHOWN, MARKED] = [0, 128, 255];
// A dot is drawn at least and at most so many CSS pixels wide.
export const [SMALLEST, LARGEST] = [2, 14];

const DOTS = [
  `in vec3 place; in vec4 colour; out vec3 shade;
  uniform mat4 rows; uniform vec2 screen; uniform vec3 marking; uniform float metres, pixel;
  uniform vec4 keyhole;
  void main() {
    vec4 seen = vec4(place, 1) * rows;
    vec4 hole = keyhole * rows;
    bool covers = keyhole.w > 0.0 && seen.z < hole.z - 0.7
      && distance(seen.xy / seen.w, hole.xy / hole.w) < min(0.4 * (hole.z - seen.z) / hole.w, 0.15);
    // The depth is logarithmic, which serves a kerb nearby and a house far away alike.
    float depth = colour.a == 0.0 || covers || seen.z < ${NEAR} ? 2.0 : log2(seen.z) / 12.0;
    gl_Position = vec4(2.0 * seen.x * screen.y / screen.x, 2.0 * seen.y, depth * seen.w, seen.w);
    gl_PointSize = clamp(metres * screen.y / seen.w, ${SMALLEST}.0 * pixel, ${LARGEST}.0 * pixel);
    shade = colour.a < 0.9 ? colour.rgb : mix(marking, vec3(1), 0.55);
  }`,
  `in vec3 shade; out vec4 colour;
  void main() {
    if (length(gl_PointCoord - 0.5) > 0.55) discard;
    colour = vec4(shade, 1);
  }`,
];
// Eye-dome lighting (Boucheny 2009) darkens a pixel by how much nearer its neighbours are.
const SHADING = [
  `void main() { gl_Position = vec4(gl_VertexID % 2 * 4 - 1, gl_VertexID / 2 * 4 - 1, 0, 1); }`,
  `uniform highp sampler2D colours, depths; uniform float pixel, strength; out vec4 colour;
  float depth(vec2 step) {
    return texture(depths, (gl_FragCoord.xy + step * pixel) / vec2(textureSize(depths, 0))).r;
  }
  void main() {
    float here = depth(vec2(0)), behind = 0.0;
    for (int side = 0; side < 4; side++) {
      vec2 step = 1.5 * vec2(cos(float(side) * 1.5708), sin(float(side) * 1.5708));
      behind += min(max(here - depth(step), 0.0) * strength, 0.22);
    }
    vec3 own = texelFetch(colours, ivec2(gl_FragCoord.xy), 0).rgb;
    colour = vec4(here == 1.0 ? own : own * (1.0 - min(behind, 0.6)), 1);
  }`,
];

export class Renderer {
  count = 0;

  /** @param {HTMLCanvasElement} canvas */
  constructor(canvas) {
    const gl = canvas.getContext("webgl2", { antialias: false, depth: false });
    if (!gl) throw new Error("This page needs WebGL 2, which this browser has turned off.");
    this.gl = gl;
    this.canvas = canvas;
    this.dots = this.program(DOTS);
    this.shading = this.program(SHADING);
    this.places = gl.createBuffer();
    this.colours = gl.createBuffer();
    this.textures = [gl.createTexture(), gl.createTexture()];
    this.target = gl.createFramebuffer();
    this.attributes = gl.createVertexArray();
  }

  /** @param {string[]} sources The vertex shader's, and the fragment shader's. */
  program(sources) {
    const gl = this.gl;
    const program = gl.createProgram();
    [gl.VERTEX_SHADER, gl.FRAGMENT_SHADER].forEach((kind, index) => {
      const shader = /** @type {WebGLShader} */ (gl.createShader(kind));
      gl.shaderSource(shader, `#version 300 es\nprecision highp float;\n${sources[index]}`);
      gl.compileShader(shader);
      gl.attachShader(program, shader);
    });
    gl.linkProgram(program);
    if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
      throw new Error(`WebGL cannot draw the points: ${gl.getProgramInfoLog(program)}`);
    }
    return program;
  }

  /** @param {Float32Array} dots */
  setDots(dots) {
    this.count = dots.length / DOT_FLOATS;
    this.upload("place", this.places, dots);
  }

  /** @param {Uint8Array} colours Red, green, blue and alpha for each dot. */
  setColours(colours) {
    this.upload("colour", this.colours, colours);
  }

  /**
   * @param {string} name
   * @param {WebGLBuffer} buffer
   * @param {Float32Array | Uint8Array} values
   */
  upload(name, buffer, values) {
    const gl = this.gl;
    const place = gl.getAttribLocation(this.dots, name);
    gl.bindVertexArray(this.attributes);
    gl.bindBuffer(gl.ARRAY_BUFFER, buffer);
    gl.bufferData(gl.ARRAY_BUFFER, values, gl.DYNAMIC_DRAW);
    gl.enableVertexAttribArray(place);
    if (values instanceof Uint8Array)
      gl.vertexAttribPointer(place, 4, gl.UNSIGNED_BYTE, true, 0, 0);
    else gl.vertexAttribPointer(place, 3, gl.FLOAT, false, 4 * DOT_FLOATS, 0);
  }

  /**
   * Give the canvas, and the textures that the dots are first drawn into, that many pixels.
   * @param {number} width
   * @param {number} height
   */
  resize(width, height) {
    const gl = this.gl;
    Object.assign(this.canvas, { width, height });
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.target);
    const kinds = [
      [gl.RGBA8, gl.RGBA, gl.UNSIGNED_BYTE, gl.COLOR_ATTACHMENT0],
      [gl.DEPTH_COMPONENT24, gl.DEPTH_COMPONENT, gl.UNSIGNED_INT, gl.DEPTH_ATTACHMENT],
    ];
    kinds.forEach(([stored, layout, type, attachment], unit) => {
      gl.activeTexture(gl.TEXTURE0 + unit);
      gl.bindTexture(gl.TEXTURE_2D, this.textures[unit]);
      gl.texImage2D(gl.TEXTURE_2D, 0, stored, width, height, 0, layout, type, null);
      for (const key of [gl.TEXTURE_MIN_FILTER, gl.TEXTURE_MAG_FILTER]) {
        gl.texParameteri(gl.TEXTURE_2D, key, gl.NEAREST);
      }
      for (const key of [gl.TEXTURE_WRAP_S, gl.TEXTURE_WRAP_T]) {
        gl.texParameteri(gl.TEXTURE_2D, key, gl.CLAMP_TO_EDGE);
      }
      gl.framebufferTexture2D(gl.FRAMEBUFFER, attachment, gl.TEXTURE_2D, this.textures[unit], 0);
    });
  }

  /**
   * @param {import("./camera.js").Camera} camera
   * @param {{metres: number, marking: number[], keyhole: number[] | null, pixel: number}} look
   *   A dot's width, the colour of marked ones, a point to keep in sight, and the
   *   pixels to draw for each CSS pixel.
   */
  draw(camera, { metres, marking, keyhole, pixel }) {
    const { gl, canvas } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) =>
      Math.max(Math.round(side * pixel), 1),
    );
    if (width !== canvas.width || height !== canvas.height) this.resize(width, height);
    gl.viewport(0, 0, width, height);

    let program = this.dots;
    const uniform = (/** @type {string} */ name) => gl.getUniformLocation(program, name);
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.target);
    gl.bindVertexArray(this.attributes);
    gl.enable(gl.DEPTH_TEST);
    gl.clearColor(1, 1, 1, 1);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.useProgram(program);
    gl.uniformMatrix4fv(uniform("rows"), false, camera.rows);
    gl.uniform2f(uniform("screen"), width, height);
    gl.uniform3fv(
      uniform("marking"),
      marking.map((value) => value / 255),
    );
    gl.uniform4fv(uniform("keyhole"), keyhole ? [...keyhole, 1] : [0, 0, 0, 0]);
    gl.uniform1f(uniform("metres"), metres);
    gl.uniform1f(uniform("pixel"), pixel);
    gl.drawArrays(gl.POINTS, 0, this.count);

    program = this.shading;
    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    gl.bindVertexArray(null);
    gl.disable(gl.DEPTH_TEST);
    gl.useProgram(program);
    gl.uniform1i(uniform("colours"), 0);
    gl.uniform1i(uniform("depths"), 1);
    gl.uniform1f(uniform("pixel"), pixel);
    // From above the eye is further away, which flattens the logarithm of the depth.
    gl.uniform1f(uniform("strength"), (160 * camera.targetDepth) / camera.distance);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  }
}
