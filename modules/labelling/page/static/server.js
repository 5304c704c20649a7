// The requests to rangeseg. All paths are relative, and so carry the token of the page's address.

/** @typedef {[number, number, number]} Triple */
/** @typedef {{tile?: number, frame?: number | null}} Place */
/** @typedef {{name: string, id: number, colour: Triple, ignored: boolean}} ClassEntry */
/** @typedef {{number: number, frame: number, xyz: Triple}} Question */
/**
 * @typedef {object} State
 * @property {string} title
 * @property {number} tile
 * @property {number | null} frame
 * @property {number} tiles
 * @property {number} firstFrame
 * @property {string[]} names The names of the tile's frames.
 * @property {Triple[]} path Where the sensor was in each of them.
 * @property {string[]} modes
 * @property {ClassEntry[]} classes
 * @property {{canUndo: boolean, canRedo: boolean, marks: number, accuracy: string,
 *   doubtful: Triple[]}} [editing]
 */

// A dot has so many floats: x, y, z, the intensity and the height above the ground.
export const DOT_FLOATS = 5;

/**
 * Send a request about a place, and throw an error with the server's own words if it refuses.
 * @param {string} path
 * @param {Place & {dot?: number, id?: number | null}} place
 * @param {object} [action] It makes the request a POST.
 */
export async function ask(path, { tile, frame, dot, id }, action) {
  const query = Object.entries({ tile, frame, dot, id }).filter(([, value]) => value != null);
  const address = `${path}?${query.map((pair) => pair.join("=")).join("&")}`;
  const post = action ? { method: "POST", body: JSON.stringify(action) } : {};
  const response = await fetch(address, post).catch(() => null);
  if (response?.ok) return response;
  if (response?.status === 400) throw new Error((await response.json()).error);
  if (response && response.status !== 403) throw new Error(await response.text());
  throw new Error(
    "rangeseg has stopped. All that you saw here is saved: run the same command to go on.",
  );
}

/**
 * Return a bit for each entry of a mask, in base 64.
 * @param {Uint8Array} mask
 */
export function packed(mask) {
  const bytes = new Uint8Array(Math.ceil(mask.length / 8));
  mask.forEach((isSet, index) => (bytes[index >> 3] |= isSet ? 128 >> (index & 7) : 0));
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}
