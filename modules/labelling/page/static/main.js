// Opens the page, and ties its keys and controls to what they do.

import { Page, TOOLS, tell } from "./page.js";
import { byKey, element } from "./panel.js";
import { DOT_FLOATS, ask } from "./server.js";

/**
 * Return what each key does, and what each button does by its id.
 * @param {Page} page
 */
function commands(page) {
  const { cloud, pointer } = page;
  const frameSlider = element("frame", HTMLInputElement);
  const within = (/** @type {number} */ number, /** @type {number} */ count) =>
    Math.min(Math.max(number, 0), count - 1);
  const toFrame = (/** @type {number} */ step) =>
    page.go(({ tile, firstFrame, names }) => ({
      tile,
      frame: firstFrame + within(frameSlider.valueAsNumber + step, names.length),
    }));
  const toTile = (/** @type {number} */ step) =>
    page.go(({ tile, tiles }) => ({ tile: within(tile + step, tiles), frame: null }));
  const toggleFrame = () => {
    if (page.state.frame !== null) page.go(({ tile }) => ({ tile, frame: null }));
    else if (page.question) page.go(({ tile }) => ({ tile, frame: page.question?.frame }));
    else toFrame(0);
  };
  const change = (/** @type {Partial<Page>} */ values) => Object.assign(page, values).update();
  const [click, brush, lasso] = TOOLS.map((tool) => () => change({ tool }));
  const modeMenu = element("mode", HTMLSelectElement);
  const finish = () =>
    page.inTurn(async () => {
      await ask("finish", {}, {});
      const text = page.state.editing ? "The terminal shows how the labels are written." : "";
      document.body.replaceChildren(`Finished. ${text}`);
      document.body.className = "finished";
      document.onkeydown = null;
    });

  /** @type {Record<string, () => void>} */
  const buttons = {
    ...{ click, brush, lasso, finish },
    undo: () => page.act({ do: "undo" }),
    redo: () => page.act({ do: "redo" }),
    doubtful: () => page.flyToDoubt(),
    check: () => page.toggleChecking(),
    picture: () => page.savePicture(),
    "previous-tile": () => toTile(-1),
    "next-tile": () => toTile(1),
    single: toggleFrame,
  };
  /** @type {Record<string, () => unknown>} */
  const editingKeys = {
    ...{ q: click, w: brush, e: lasso, z: buttons.undo, y: buttons.redo },
    ...{ n: buttons.doubtful, k: buttons.check, " ": () => page.answer(null) },
    "[": () => (pointer.brushPixels = Math.max(pointer.brushPixels / 1.3, 4)),
    "]": () => (pointer.brushPixels = Math.min(pointer.brushPixels * 1.3, 200)),
  };
  /** @type {Record<string, () => unknown>} */
  const keys = {
    ...(page.state.editing ? editingKeys : {}),
    ...{ p: buttons.picture, f: toggleFrame, ",": () => toFrame(-1), ".": () => toFrame(1) },
    ...{ pageup: () => toTile(-1), pagedown: () => toTile(1), escape: () => pointer.cancel() },
    m: () => change({ mode: page.modes[(modeMenu.selectedIndex + 1) % page.modes.length] }),
    h: () => page.chosen !== null && page.hide(page.chosen),
    t: () => (cloud.camera.isAbove = !cloud.camera.isAbove),
    r: () => cloud.camera.fit(cloud.dots, DOT_FLOATS, page.state.path),
    c: () =>
      pointer.dot >= 0 && Object.assign(cloud.camera.target, [...cloud.placeOf(pointer.dot)]),
    "-": () => (cloud.size /= 1.3),
    "+": () => (cloud.size *= 1.3),
    "=": () => (cloud.size *= 1.3),
    arrowleft: () => cloud.camera.move(0.1, 0),
    arrowright: () => cloud.camera.move(-0.1, 0),
    arrowup: () => cloud.camera.move(0, 0.1),
    arrowdown: () => cloud.camera.move(0, -0.1),
  };
  frameSlider.oninput = () => toFrame(0);
  modeMenu.onchange = () => change({ mode: modeMenu.value });
  return { buttons, keys };
}

/** @param {Page} page */
function listen(page) {
  const { buttons, keys } = commands(page);
  for (const [id, command] of Object.entries(buttons)) element(id, HTMLElement).onclick = command;
  element("cut", HTMLInputElement).oninput = () => page.update();
  element("new-class", HTMLFormElement).onsubmit = (event) => {
    const field = element("new-name", HTMLInputElement);
    event.preventDefault();
    page.act({ do: "class", name: field.value });
    field.value = "";
    field.blur();
  };
  // A control that kept the focus would take the keys for itself.
  page.overlay.onpointerenter = () => {
    const focused = document.activeElement;
    if (focused instanceof HTMLElement && !isTextField(focused)) focused.blur();
  };
  document.onkeydown = (event) => {
    const key = event.key.toLowerCase();
    // Some keyboards give [ and ] only with Ctrl and Alt together.
    const isBrowsers = (event.ctrlKey || event.metaKey) && !event.altKey && !"zy".includes(key);
    if (isTextField(event.target) || isBrowsers) return;
    // The digits go by their place on the keyboard, since Shift gives other signs in each country.
    const digit =
      event.altKey || event.getModifierState("AltGraph") ? null : /\d$/.exec(event.code);
    if (digit && /^(Digit|Numpad)/.test(event.code)) {
      const entry = byKey(page.state.classes)[((Number(digit[0]) + 9) % 10) + 10 * +event.shiftKey];
      if (entry && !event.repeat) page.choose(entry.id);
    } else if (Object.hasOwn(keys, key)) {
      keys[key === "z" && event.shiftKey ? "y" : key]();
      page.pointer.hover();
      page.cloud.redraw();
    } else return;
    event.preventDefault();
  };
  new ResizeObserver(() => page.cloud.redraw()).observe(page.overlay);
}

/** @param {EventTarget | null} target */
function isTextField(target) {
  return target instanceof HTMLInputElement && target.type === "text";
}

try {
  tell("Opening the drive …");
  const page = new Page(await (await ask("state", {})).json());
  listen(page);
  page.go((state) => state);
} catch (error) {
  tell(error instanceof Error ? error.message : String(error), true);
}
