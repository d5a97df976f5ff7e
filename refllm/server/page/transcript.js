// The open conversation's messages on the page, kept in step with it.
import { byId, element } from "./dom.js";
import { connection } from "./models.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";

const NEAR_THE_END = 40; // pixels

const scroller = byId("scroller");
const transcripts = new WeakMap(); // kept, so that an open editor survives a look at another conversation
let current = null;
let following = true; // whether the view stays at the end as it grows
let lastTop = 0;

class Transcript {
  node = element("div");
  views = new Map();
  #frame = null;

  constructor(conversation) {
    this.conversation = conversation;
    conversation.addEventListener("message", ({ detail: id }) => this.#onChange(id));
  }

  // A growing reply is drawn once a frame, and alone. Any other change may alter its neighbours' buttons.
  #onChange(id) {
    if (this !== current) return;
    const view = this.views.get(id);
    if (view?.node.ariaBusy !== "true" || this.conversation.running?.reply !== view.message) return this.draw();
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.views.get(id)?.draw();
    });
  }

  draw() {
    for (const [id, view] of this.views) {
      if (view.message) continue;
      view.node.remove();
      this.views.delete(id);
    }
    this.conversation.messages.forEach(({ id, role }, index) => {
      if (!this.views.has(id)) {
        const View = role === "user" ? QuestionView : ReplyView;
        this.views.set(id, new View(this.conversation, id));
        this.node.insertBefore(this.views.get(id).node, this.node.children[index] ?? null);
      }
      this.views.get(id).draw();
    });
  }
}

export function showTranscript(conversation) {
  if (!transcripts.has(conversation)) transcripts.set(conversation, new Transcript(conversation));
  current = transcripts.get(conversation);
  current.draw();
  byId("messages").replaceChildren(current.node);
  scrollToEnd();
}

export function scrollToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
}

scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
  if (isAtEnd) following = true;
  else if (scroller.scrollTop < lastTop) following = false;
  lastTop = scroller.scrollTop;
};
// What the user opens, such as the thinking or an editor, must not slide away.
scroller.onclick = () => {
  if (!current.conversation.running) following = false;
};
const sizes = new ResizeObserver(() => following && scrollToEnd());
sizes.observe(scroller);
sizes.observe(byId("messages"));

// Replies that could not be parsed while the server was away.
connection.addEventListener("up", () => current?.views.forEach((view) => view.markdown?.catchUp()));
