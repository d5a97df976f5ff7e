// What the views of a question and of a reply share.
import { button, byId, element, singleClick } from "./dom.js";
import { clearNotice, report } from "./notices.js";

export class MessageView {
  status = element("span", { className: "status" });
  editButton = button("Edit", singleClick(() => this.edit()));
  removeButton = button("Remove", singleClick(() => this.remove()));

  constructor(conversation, id) {
    this.conversation = conversation;
    this.id = id;
  }

  // Looked up each time, since another tab's change replaces the object.
  get message() {
    return this.conversation.find(this.id);
  }

  remove() {
    const { conversation, message } = this;
    const next = conversation.after(message);
    const hasEmptyReply = message.role === "user" && next?.versions?.length === 0; // only its error, say
    const removed = hasEmptyReply ? [message, next] : [message];
    for (const each of removed) conversation.remove(each);
    const undo = () => {
      clearNotice("report");
      for (const each of removed) conversation.put(each);
    };
    report("The message was removed.", { Undo: undo });
    byId("scroller").focus({ preventScroll: true }); // the button that had the focus is gone
  }
}
