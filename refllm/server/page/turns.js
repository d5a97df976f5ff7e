// Which messages the model is given, and in what form.
import { shownVersion } from "./conversation.js";

// A question that the server refused would make every later request fail too.
export const wasRefused = (question, next) => question.role === "user" && Boolean(next?.refused);

export function turnsOf(messages, system) {
  const turns = system ? [{ role: "system", content: system, images: [] }] : [];
  messages.forEach((message, i) => {
    if (wasRefused(message, messages[i + 1])) return;
    const { content = "", images = [], reasoning } = message.role === "user" ? message : (shownVersion(message) ?? {});
    if (!content.trim() && !images.length) return; // a reply that failed, or was stopped before its first word
    const last = turns.at(-1);
    if (last?.role === message.role) {
      // Many chat templates insist that the roles alternate.
      last.content = [last.content, content].filter(Boolean).join("\n\n");
      last.images = [...last.images, ...images];
    } else {
      turns.push({ role: message.role, content, images, reasoning });
    }
  });
  return turns.map(openAiMessage);
}

function openAiMessage({ role, content, images, reasoning }) {
  if (!images.length) return { role, content, reasoning_content: reasoning || undefined };
  const pictures = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...pictures, { type: "text", text: content }] };
}
