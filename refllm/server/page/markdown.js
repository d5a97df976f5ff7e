// Markdown on the page. The server parses it (page_markdown.py), and this makes DOM nodes of the tree.
import { postJson } from "./api.js";
import { copyButton } from "./copy.js";
import { element, patch, sleep } from "./dom.js";
import { direction, plainText } from "./text.js";

const PAUSE_MS = 100; // between parses of a growing text
const HAS_DIRECTION = /^(p|h\d|ul|ol|blockquote|table|th|td)$/;

export class MarkdownView {
  node = element("div", { className: "content" });
  #wanted = { text: "", growing: false };
  #drawn = this.#wanted; // null while it is shown as plain text
  #settled = { text: "", nBlocks: 0 }; // the first blocks, which more text cannot change
  #busy = false;

  show(text, growing) {
    if (text === this.#wanted.text && growing === this.#wanted.growing) return;
    const continues = this.node.hasChildNodes() && text.startsWith(this.#wanted.text);
    this.#wanted = { text, growing };
    if (!continues) this.#drawPlain();
    this.catchUp();
  }

  // One request at a time, each for the newest text.
  async catchUp() {
    if (this.#busy) return;
    this.#busy = true;
    try {
      while (this.#drawn !== this.#wanted) {
        const started = performance.now();
        await this.#drawParsed(this.#wanted);
        // Parsing takes time from the model, so a slow parse earns a longer pause.
        if (this.#wanted.growing) await sleep(PAUSE_MS + performance.now() - started);
      }
    } catch (error) {
      if (this.#drawn?.text !== this.#wanted.text) this.#drawPlain();
      if (error.status === 400) this.#drawn = this.#wanted; // too long, so asking again is no use
    }
    this.#busy = false;
  }

  #drawPlain() {
    patch(this.node, this.#wanted.text ? plainText(this.#wanted.text) : []);
    this.#drawn = null;
    this.#settled = { text: "", nBlocks: 0 };
  }

  async #drawParsed(wanted) {
    // The last parse takes the whole text, in which a link may be defined far from its use.
    if (!wanted.growing) this.#settled = { text: "", nBlocks: 0 };
    const settled = this.#settled;
    const tail = wanted.text.slice(settled.text.length);
    const { blocks } = tail ? await postJson("page/markdown", { text: tail }) : { blocks: [] };
    if (settled !== this.#settled) return; // another text took its place meanwhile
    patch(this.node, blocks.map(toNode), settled.nBlocks);
    this.#drawn = wanted;
    // The last block may yet join the one before it, as "2" does when it becomes "2." after a list.
    const nSettled = blocks.length - 2;
    if (nSettled > 0) {
      const lines = tail.split(/(?<=\n|\r(?!\n))/).slice(0, blocks[nSettled].line);
      this.#settled = { text: settled.text + lines.join(""), nBlocks: settled.nBlocks + nSettled };
    }
  }
}

function toNode(tree) {
  if (typeof tree === "string") return new Text(tree);
  const node = element(tree.tag, {}, tree.children.map(toNode));
  if (tree.tag === "pre") return codeBlock(node, tree.language);
  if (tree.tag === "a") Object.assign(node, { href: tree.href, title: tree.href, target: "_blank", rel: "noreferrer" });
  if (tree.start !== undefined) node.start = tree.start;
  if (tree.align) node.className = tree.align;
  if (HAS_DIRECTION.test(tree.tag)) node.dir = direction(prose(tree));
  return node;
}

function prose(tree) {
  if (typeof tree === "string") return tree;
  return tree.tag === "code" ? " " : tree.children.map(prose).join(" ");
}

function codeBlock(pre, language) {
  const copy = copyButton("Copy code", (pressed) => pressed.closest("figure").lastChild.textContent);
  const caption = element("figcaption", {}, [element("span", {}, [language]), copy]);
  return element("figure", { dir: "ltr" }, [caption, pre]);
}
