// One of the assistant's messages on the page, as it grows.
import { shownVersion } from "./conversation.js";
import { copyButton } from "./copy.js";
import { button, element, patch, singleClick } from "./dom.js";
import { edit } from "./editor.js";
import { answer } from "./generate.js";
import { MarkdownView } from "./markdown.js";
import { MessageView } from "./message.js";
import { plainText } from "./text.js";
import { TokensView } from "./tokens.js";

export class ReplyView extends MessageView {
  markdown = new MarkdownView();
  #tokens = new TokensView();
  #wantsTokens = false;
  #thought = element("div");
  #thinking = element("details", { className: "thinking" }, [element("summary", {}, ["Thinking"]), this.#thought]);
  #error = element("p", { className: "error", role: "alert" });
  #toggle = button("Tokens", () => this.#switchView());
  #copy = copyButton("Copy", () => shownVersion(this.message).content);
  #again = button("Regenerate", singleClick(() => answer(this.conversation, this.#question)));
  #earlier = button("‹", () => this.#turn(-1), { ariaLabel: "Earlier version" });
  #later = button("›", () => this.#turn(1), { ariaLabel: "Later version" });
  #position = element("span");
  #pager = element("span", { className: "pager" }, [this.#earlier, this.#position, this.#later]);

  node = element("article", { className: "assistant", ariaLabel: "The model" }, [
    this.#thinking,
    this.markdown.node,
    this.#tokens.node,
    this.#error,
    element("footer", {}, [
      this.status,
      this.#pager,
      this.#toggle,
      this.#copy,
      this.editButton,
      this.#again,
      this.removeButton,
    ]),
  ]);

  get #question() {
    const previous = this.conversation.before(this.message).at(-1);
    return previous?.role === "user" ? previous : null;
  }

  draw() {
    const { message, conversation } = this;
    const running = conversation.running?.reply === message ? conversation.running : null;
    const version = shownVersion(message);
    const { content = "", reasoning = "", tokens = [] } = version ?? {};
    const showsTokens = this.#wantsTokens && tokens.length > 0;

    this.node.ariaBusy = String(Boolean(running));
    this.#thinking.hidden = !reasoning;
    patch(this.#thought, plainText(reasoning));
    this.markdown.node.hidden = showsTokens;
    this.#tokens.node.hidden = !showsTokens;
    if (showsTokens) this.#tokens.show(tokens);
    else this.markdown.show(content, Boolean(running));
    if (this.#error.textContent !== message.error) this.#error.textContent = message.error;

    this.status.textContent = running?.progress || statusOf(message, running);
    this.#toggle.hidden = !tokens.length;
    this.#toggle.ariaPressed = String(showsTokens);
    this.#copy.hidden = this.editButton.hidden = !version;
    this.#again.hidden = !this.#question;
    this.#again.textContent = version ? "Regenerate" : "Try again";
    this.#again.disabled = this.editButton.disabled = Boolean(conversation.running);
    this.#pager.hidden = message.versions.length < 2;
    this.#position.textContent = `${message.shown + 1} / ${message.versions.length}`;
  }

  edit() {
    const version = shownVersion(this.message);
    const save = ({ content }) => {
      if (content === version.content) return;
      Object.assign(shownVersion(this.message), { content, tokens: [], speed: "", ending: "edited" });
      this.conversation.put(this.message);
    };
    edit(this.node, version, { Save: save });
  }

  #switchView() {
    this.#wantsTokens = !this.#wantsTokens;
    this.draw();
  }

  #turn(step) {
    const { message } = this;
    message.shown = (message.shown + step + message.versions.length) % message.versions.length;
    this.conversation.saveMessage(message);
    this.draw();
  }
}

function statusOf(reply, running) {
  const version = shownVersion(reply);
  if (!version) return running || reply.error ? "" : "Stopped before the reply began";
  const isGrowing = running && version === reply.versions.at(-1);
  return [version.model, version.speed, isGrowing ? "" : version.ending].filter(Boolean).join(" · ");
}
