// Release 0.1.0 kept one conversation in the tab's sessionStorage, as a bare list of messages.
import { Conversation, newSummary, newVersion } from "./conversation.js";
import { addConversation } from "./library.js";
import { recall } from "./settings.js";

export async function migrate() {
  const old = recall("sessionStorage", "messages");
  if (!Array.isArray(old) || !old.length) return;
  const messages = old.map((message, id) => ({ id, ...(message.role === "user" ? question : reply)(message) }));
  const conversation = new Conversation(newSummary(), { messages });
  if (await addConversation(conversation)) sessionStorage.removeItem("refllm.messages");
  history.replaceState(null, "", `#${conversation.id}`); // the tab goes on showing it
}

function question({ content, images = [] }) {
  return { role: "user", content, images };
}

function reply({ content, reasoning_content: reasoning = "", status: speed = "", error = "" }) {
  const versions = content || reasoning ? [newVersion({ content, reasoning, speed })] : [];
  return { role: "assistant", versions, shown: 0, error, refused: false };
}
