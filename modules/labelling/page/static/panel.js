// The table of classes and the legend. Names only ever enter the page as text.

import { css } from "./colours.js";

/** @typedef {import("./server.js").ClassEntry} ClassEntry */

/**
 * Return the page's element of that id, which must be of that type.
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 */
export function element(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`The page lacks ${id}.`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {object} properties
 * @returns {HTMLElementTagNameMap[K]}
 */
export function made(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

/** @param {number[]} colour */
function swatch(colour) {
  const span = made("span", { className: "swatch" });
  span.style.background = css(colour);
  return span;
}

/**
 * Return the classes in the order of their keys: 1 to 9 and 0, and then those with Shift.
 * @param {ClassEntry[]} classes
 */
export function byKey(classes) {
  return classes.toSorted((one, other) => Number(one.ignored) - Number(other.ignored));
}

/**
 * @typedef {object} ClassList
 * @property {ClassEntry[]} classes
 * @property {number[]} shares
 * @property {number | null} chosen
 * @property {Set<number>} hidden
 * @property {(id: number) => void} choose
 * @property {(id: number) => void} hide
 * @property {((id: number, name: string) => void) | null} rename
 */

/** @param {ClassList} list */
export function showClasses({ classes, shares, chosen, hidden, choose, hide, rename }) {
  const rows = byKey(classes).map((entry, place) => {
    const { id, name, colour } = entry;
    const key = place < 20 ? `${place < 10 ? "" : "⇧"}${(place + 1) % 10}` : "";
    const share = 100 * shares[classes.indexOf(entry)];
    const text = made("span", { className: "name", textContent: name, title: `${name}: id ${id}` });
    const shown = made("input", { type: "checkbox", checked: !hidden.has(id), title: "Shown" });
    const row = made("li", { className: id === chosen ? "chosen" : "" });
    row.dataset.id = String(id);
    row.append(made("kbd", { textContent: key }), swatch(colour), text);
    const percent = share >= 0.1 ? `${share.toFixed(1)}%` : share ? "<0.1%" : "";
    row.append(made("span", { className: "share", textContent: percent }), shown);
    row.onclick = ({ target }) => {
      if (target === shown) hide(id);
      else if (!(target instanceof HTMLInputElement)) choose(id);
    };
    text.ondblclick = () => {
      if (!rename) return;
      const field = made("input", { className: "name", value: name, maxLength: 100 });
      field.onkeydown = ({ key }) => {
        if (key === "Escape") field.value = name;
        if (key === "Enter" || key === "Escape") field.blur();
      };
      field.onblur = () => {
        field.onblur = null;
        field.replaceWith(text);
        if (field.value !== name) rename(id, field.value);
      };
      text.replaceWith(field);
      field.select();
    };
    return row;
  });
  element("classes", HTMLElement).replaceChildren(...rows);
}

/** @param {number} id */
export function showChosen(id) {
  for (const row of element("classes", HTMLElement).querySelectorAll("li")) {
    row.classList.toggle("chosen", row.dataset.id === String(id));
  }
}

/** @param {import("./colours.js").Legend} legend */
export function showLegend(legend) {
  const parts = legend.flatMap(({ name, colour }) => [swatch(colour), name]);
  element("legend", HTMLElement).replaceChildren(...parts);
}
