// A reply token by token. The less likely a token was, the deeper its colour; pointing at one lists its rivals.
// A token is {rivals, rank}: [text, logprob] pairs, likeliest first, and the index of the one that was written.
import { byId, element } from "./dom.js";

const GAP = 6; // pixels between a token and its alternatives

const box = byId("alternatives");
const hideAlternatives = () => (box.hidden = true);

// From an entry of the API's `logprobs`, which takes several times the room.
export function compactToken(entry) {
  const listed = entry.top_logprobs.some(({ id }) => id === entry.id);
  const rivals = listed ? entry.top_logprobs : [...entry.top_logprobs, entry];
  return {
    rivals: rivals.map((rival) => [spelling(rival), rival.logprob ?? -1e9]), // JSON has null for -Infinity
    rank: rivals.findIndex(({ id }) => id === entry.id),
  };
}

// A token that is only part of a character has no text of its own.
function spelling({ token, bytes }) {
  const whole = new TextEncoder().encode(token).length === bytes.length;
  return whole ? token : bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
}

// The view is one stop for Tab, and the arrow keys move within it (a roving tabindex).
export class TokensView {
  node = element("div", { className: "tokens", role: "group", ariaLabel: "Tokens; arrow keys move among them" });
  #tokens = null;

  constructor() {
    this.node.onkeydown = (event) => this.#move(event);
  }

  show(tokens) {
    if (tokens !== this.#tokens) this.node.replaceChildren();
    this.#tokens = tokens;
    for (const token of tokens.slice(this.node.childElementCount)) this.node.append(this.#tokenNode(token));
  }

  #tokenNode(token) {
    const [text, logprob] = token.rivals[token.rank];
    const tabIndex = this.node.firstChild ? -1 : 0;
    const node = element("span", { className: "token", tabIndex }, [text.replaceAll("\n", "↵\n")]);
    node.style.setProperty("--doubt", 1 - Math.exp(logprob));
    node.onmouseenter = () => showAlternatives(node, token);
    node.onfocus = () => {
      this.node.querySelector('[tabindex="0"]').tabIndex = -1;
      node.tabIndex = 0;
      showAlternatives(node, token);
    };
    node.onmouseleave = node.onblur = hideAlternatives;
    return node;
  }

  #move(event) {
    const destinations = {
      ArrowLeft: event.target.previousSibling,
      ArrowRight: event.target.nextSibling,
      Home: this.node.firstChild,
      End: this.node.lastChild,
    };
    if (!destinations[event.key]) return;
    event.preventDefault();
    destinations[event.key].focus();
  }
}

function showAlternatives(node, { rivals, rank }) {
  box.replaceChildren(
    ...rivals.flatMap(([text, logprob], index) => {
      const chosen = index === rank ? "chosen" : "";
      const probability = Math.exp(logprob);
      return [
        element("span", { className: chosen }, [`"${text.replaceAll("\n", "↵")}"`]),
        element("meter", { value: probability }),
        element("span", { className: `percent ${chosen}` }, [`${(100 * probability).toFixed(1)}%`]),
      ];
    }),
  );
  box.hidden = false;
  const { left, top, bottom } = node.getBoundingClientRect();
  const fitsBelow = bottom + GAP + box.offsetHeight < innerHeight;
  box.style.left = `${Math.max(0, Math.min(left, innerWidth - box.offsetWidth))}px`;
  box.style.top = `${Math.max(0, fitsBelow ? bottom + GAP : top - GAP - box.offsetHeight)}px`;
}

addEventListener("keydown", (event) => {
  if (event.key === "Escape") hideAlternatives();
});
addEventListener("pointerdown", (event) => {
  if (!event.target.closest(".token")) hideAlternatives();
});
addEventListener("hashchange", hideAlternatives);
