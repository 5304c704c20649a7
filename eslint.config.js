import js from "@eslint/js";

// tsc knows the browser's names. The properties below would turn a user's text into markup.
const markup = ["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property }));
export default [
  js.configs.recommended,
  { rules: { "no-undef": "off", "no-restricted-properties": ["error", ...markup] } },
];
