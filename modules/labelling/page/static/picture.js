// Saves the view as a PNG file that is large enough for print, with its legend below.

import { css } from "./colours.js";
import { made } from "./panel.js";

// In pixels. That is 400 dots an inch across a whole page.
const WIDTH = 2800;
const LINE = 64;

/**
 * @param {import("./cloud.js").Cloud} cloud
 * @param {import("./colours.js").Legend} legend
 * @param {string} name The file's, without its suffix.
 */
export function savePicture(cloud, legend, name) {
  const picture = made("canvas", {});
  const pen = /** @type {CanvasRenderingContext2D} */ (picture.getContext("2d"));
  const font = `${0.6 * LINE}px sans-serif`;
  let [x, line] = [LINE / 2, 0];
  pen.font = font;
  const entries = legend.map((entry) => {
    const width = pen.measureText(entry.name).width + 1.5 * LINE;
    if (x + width > WIDTH && x > LINE) [x, line] = [LINE / 2, line + 1];
    x += width;
    return { ...entry, left: x - width, line };
  });

  cloud.mark([]);
  cloud.draw(WIDTH / cloud.screen.width);
  const top = cloud.canvas.height + LINE / 2;
  Object.assign(picture, { width: WIDTH, height: top + (line + 1) * LINE });
  Object.assign(pen, { font, textBaseline: "top", fillStyle: "white" });
  pen.fillRect(0, 0, picture.width, picture.height);
  pen.drawImage(cloud.canvas, 0, 0);
  cloud.redraw();
  for (const { name: text, colour, left, line: row } of entries) {
    pen.fillStyle = css(colour);
    pen.fillRect(left, top + row * LINE, 0.6 * LINE, 0.6 * LINE);
    pen.fillStyle = "black";
    pen.fillText(text, left + 0.8 * LINE, top + row * LINE);
  }
  picture.toBlob((blob) => {
    if (blob) made("a", { href: URL.createObjectURL(blob), download: `${name}.png` }).click();
  });
}
