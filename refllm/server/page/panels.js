// The side panels. On a narrow screen a panel covers the conversation, so only one is open at a time.
import { byId } from "./dom.js";

const PANELS = ["chats", "settings"];
const narrow = matchMedia("(max-width: 60rem)"); // as in style.css

export function showPanel(name, shown = true) {
  if (shown) uncover();
  byId(name).hidden = !shown;
  byId(`toggle-${name}`).ariaExpanded = String(shown);
}

export function uncover() {
  if (narrow.matches) for (const name of PANELS) showPanel(name, false);
}

for (const name of PANELS) {
  const toggle = byId(`toggle-${name}`);
  toggle.onclick = () => showPanel(name, byId(name).hidden);
  toggle.onkeydown = byId(name).onkeydown = (event) => {
    if (event.key !== "Escape") return;
    showPanel(name, false);
    toggle.focus();
  };
}
narrow.onchange = uncover;
showPanel("chats", !narrow.matches);
