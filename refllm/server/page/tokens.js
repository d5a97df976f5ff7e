// A reply token by token. The less likely a token was, the deeper its colour; pointing at one lists its rivals.
import { byId, element } from "./dom.js";

// A token that is only part of a character has no text of its own.
function spelling({ token, bytes }) {
  const whole = new TextEncoder().encode(token).length === bytes.length;
  return whole ? token : bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
}

export function tokenNode(entry) {
  const node = element("span", { className: "token", tabIndex: 0 }, [spelling(entry).replaceAll("\n", "↵\n")]);
  node.style.setProperty("--doubt", 1 - Math.exp(entry.logprob));
  node.onmouseenter = node.onfocus = () => showAlternatives(node, entry);
  node.onmouseleave = node.onblur = () => (byId("alternatives").hidden = true);
  return node;
}

function showAlternatives(node, entry) {
  const box = byId("alternatives");
  const listed = entry.top_logprobs.some(({ id }) => id === entry.id);
  box.replaceChildren(
    ...[...entry.top_logprobs, ...(listed ? [] : [entry])].flatMap((rival) => {
      const chosen = rival.id === entry.id ? "chosen" : "";
      const probability = Math.exp(rival.logprob);
      return [
        element("span", { className: chosen }, [`"${spelling(rival).replaceAll("\n", "↵")}"`]),
        element("meter", { value: probability }),
        element("span", { className: `percent ${chosen}` }, [`${(100 * probability).toFixed(1)}%`]),
      ];
    }),
  );
  box.hidden = false;
  const { left, top, bottom } = node.getBoundingClientRect();
  const fitsBelow = bottom + 6 + box.offsetHeight < innerHeight;
  box.style.left = `${Math.max(0, Math.min(left, innerWidth - box.offsetWidth))}px`;
  box.style.top = `${Math.max(0, fitsBelow ? bottom + 6 : top - 6 - box.offsetHeight)}px`;
}
