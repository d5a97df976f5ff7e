// Buttons that copy text to the clipboard.
import { button, element, sleep } from "./dom.js";

export function copyButton(label, getText) {
  return button(label, async ({ currentTarget: pressed }) => {
    pressed.textContent = (await copy(getText(pressed))) ? "Copied" : "Could not copy";
    await sleep(1500);
    pressed.textContent = label;
  });
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copySelection(text); // a page served over plain HTTP to another device has no Clipboard API
  }
}

function copySelection(text) {
  const focused = document.activeElement;
  const field = element("textarea", { className: "offscreen", value: text, readOnly: true });
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused.focus();
  return copied;
}
