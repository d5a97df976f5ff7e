// One of the assistant's messages on the page, as it grows.
import { element } from "./dom.js";
import { markdown } from "./markdown.js";
import { tokenNode } from "./tokens.js";

export class ReplyView {
  constructor(message, onAgain) {
    this.message = message;
    this.entries = [];
    this.thought = element("div");
    this.thinking = element("details", { className: "thinking" }, [element("summary", {}, ["Thinking"]), this.thought]);
    this.content = element("div", { className: "content" });
    this.tokens = element("div", { className: "tokens", hidden: true });
    this.error = element("p", { className: "error", role: "alert" });
    this.speed = element("span", { className: "speed" });
    this.toggle = element("button", { ariaPressed: "false", onclick: () => this.switchView() }, ["Tokens"]);
    const copy = () => navigator.clipboard.writeText(message.content);
    const footer = element("footer", {}, [
      this.speed,
      this.toggle,
      element("button", { onclick: copy, hidden: !navigator.clipboard }, ["Copy"]),
      element("button", { className: "again", onclick: onAgain }, ["Regenerate"]),
    ]);
    const parts = [this.thinking, this.content, this.tokens, this.error, footer];
    this.node = element("article", { className: "assistant" }, parts);
    this.draw();
  }

  add({ choices: [choice], timings, prompt_progress: progress }) {
    const { message } = this;
    message.content += choice.delta.content ?? "";
    if (choice.delta.reasoning_content) {
      message.reasoning_content = (message.reasoning_content ?? "") + choice.delta.reasoning_content;
    }
    this.entries.push(...(choice.logprobs?.content ?? []));
    if (progress) {
      message.status = `Reading the prompt: ${progress.processed} of ${progress.total} tokens`;
    } else if (timings) {
      const { predicted_n, predicted_per_second, prompt_n, cache_n } = timings;
      message.status = `${predicted_n} tokens, ${predicted_per_second.toFixed(1)} tokens/s`;
      message.status += ` · prompt: ${prompt_n} new, ${cache_n} cached`;
    }
    if (choice.finish_reason === "length") message.status += " · reached the token limit";
  }

  switchView() {
    this.content.hidden = this.tokens.hidden;
    this.tokens.hidden = !this.tokens.hidden;
    this.toggle.ariaPressed = String(this.content.hidden);
    this.draw();
  }

  draw() {
    const { message } = this;
    this.thinking.hidden = !message.reasoning_content;
    this.thought.textContent = message.reasoning_content ?? "";
    this.speed.textContent = message.status ?? "";
    this.error.textContent = message.error ?? "";
    this.toggle.hidden = !this.entries.length;
    if (this.tokens.hidden) {
      // Blocks that have not changed stay, so that text in them can be selected while more arrives.
      const old = [...this.content.children];
      const fresh = markdown(message.content);
      fresh.forEach((node, i) => (old[i] ? old[i].isEqualNode(node) || old[i].replaceWith(node) : this.content.append(node)));
      old.slice(fresh.length).forEach((node) => node.remove());
    } else {
      for (const entry of this.entries.slice(this.tokens.childElementCount)) this.tokens.append(tokenNode(entry));
    }
  }
}
