// One of the user's messages on the page.
import { copyButton } from "./copy.js";
import { button, element, patch, singleClick } from "./dom.js";
import { edit } from "./editor.js";
import { answer } from "./generate.js";
import { picture } from "./images.js";
import { MessageView } from "./message.js";
import { plainText } from "./text.js";
import { wasRefused } from "./turns.js";

export class QuestionView extends MessageView {
  #pictures = element("div");
  #text = element("div");
  #shownImages = null;
  #ask = button("Get a reply", singleClick(() => answer(this.conversation, this.message)));

  node = element("article", { className: "user", ariaLabel: "You" }, [
    element("div", { className: "bubble" }, [this.#pictures, this.#text]),
    element("footer", {}, [
      this.status,
      this.#ask,
      copyButton("Copy", () => this.message.content),
      this.editButton,
      this.removeButton,
    ]),
  ]);

  draw() {
    const { conversation, message } = this;
    const next = conversation.after(message);
    if (message.images !== this.#shownImages) this.#pictures.replaceChildren(...message.images.map(picture));
    this.#shownImages = message.images;
    patch(this.#text, plainText(message.content));
    this.status.textContent = wasRefused(message, next) ? "Refused, and so left out of later requests" : "";
    this.#ask.hidden = next?.role === "assistant";
    this.#ask.disabled = this.editButton.disabled = Boolean(conversation.running);
  }

  edit() {
    const save = (edited) => {
      const { conversation, message } = this;
      const next = conversation.after(message);
      conversation.put(Object.assign(message, edited));
      if (wasRefused(message, next)) conversation.put(Object.assign(next, { error: "", refused: false }));
    };
    const saveAndSend = (edited) => {
      save(edited);
      answer(this.conversation, this.message);
    };
    edit(this.node, this.message, { "Save and send": saveAndSend, Save: save });
  }
}
