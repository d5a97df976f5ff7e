// Conversations as files: Markdown to read, and JSON that can be imported again.
import { Conversation, newSummary, shownVersion, titleOf } from "./conversation.js";
import { element } from "./dom.js";
import { addConversation, exists, listed, openConversation } from "./library.js";
import { VERSION } from "./store.js";

const FORMAT = "refllm-chats";

export function exportMarkdown({ summary, messages }) {
  const sections = messages.flatMap((message) => (message.role === "user" ? question(message) : reply(message)));
  const name = titleOf(summary).replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "chat";
  download(`${name}.md`, "text/markdown", [[`# ${titleOf(summary)}`, ...sections].join("\n\n"), "\n"]);
}

function question({ content, images }) {
  return ["## You", ...images.map((url) => `![Attached image](${url})`), content];
}

function reply(message) {
  const version = shownVersion(message);
  if (!version) return [];
  const thinking = version.reasoning ? [version.reasoning.trim().replace(/^/gm, "> ")] : [];
  return [`## ${version.model ?? "Assistant"}`, ...thinking, version.content];
}

export async function exportAll() {
  const opened = await Promise.all(listed().map(({ id }) => openConversation(id)));
  const conversations = opened.map(({ summary, draft, messages }) => ({ summary, draft, messages }));
  const text = JSON.stringify({ format: FORMAT, version: VERSION, conversations });
  download(`${FORMAT}.json`, "application/json", [text]);
}

function download(name, type, parts) {
  const href = URL.createObjectURL(new Blob(parts, { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Nothing is overwritten: a conversation that differs from the one here is added beside it.
// Returns how many were added.
export async function importFile(file) {
  let nAdded = 0;
  for (const { summary, draft, messages } of parse(await file.text())) {
    if (exists(summary.id)) {
      const here = await openConversation(summary.id);
      if (JSON.stringify(here.messages) === JSON.stringify(messages)) continue;
      summary.id = newSummary().id;
    }
    await addConversation(new Conversation(summary, { draft, messages }));
    nAdded += 1;
  }
  return nAdded;
}

function parse(text) {
  let exported = null;
  try {
    exported = JSON.parse(text);
  } catch {}
  if (exported?.format !== FORMAT) throw new Error("it is not a file that Export all wrote");
  if (exported.version > VERSION) throw new Error("a newer refllm wrote it");
  if (!listOf(isConversation)(exported.conversations)) throw new Error("it is damaged");
  return exported.conversations;
}

const isText = (value) => typeof value === "string";
const listOf = (isItem) => (value) => Array.isArray(value) && value.every(isItem);
const shaped = (checks) => (value) => Object.entries(checks).every(([name, check]) => check(value?.[name]));
const isImages = listOf((url) => isText(url) && url.startsWith("data:image/"));
const isRivals = listOf(shaped({ 0: isText, 1: Number.isFinite }));
const isToken = (token) => isRivals(token?.rivals) && Number.isInteger(token.rank) && token.rank in token.rivals;
const isVersion = shaped({ content: isText, reasoning: isText, tokens: listOf(isToken) });
const messageChecks = new Map([
  ["user", shaped({ id: Number.isFinite, content: isText, images: isImages })],
  ["assistant", shaped({ id: Number.isFinite, versions: listOf(isVersion), shown: Number.isInteger, error: isText })],
]);
const isConversation = shaped({
  summary: shaped({ id: (id) => isText(id) && /^\w+$/.test(id), name: isText, updated: Number.isFinite }),
  draft: shaped({ text: isText, images: isImages }),
  messages: listOf((message) => messageChecks.get(message?.role)?.(message)),
});
