// All the conversations. One that has been opened stays in memory, so it can go on while another is shown,
// and is not lost when storage fails.
import { Conversation, newSummary, titleOf } from "./conversation.js";
import { listeners, readParts, readSummaries, save, saveAgain } from "./store.js";

const summaries = new Map();
const opened = new Map();

export const library = new EventTarget(); // fires "change" when the list does

const announce = () => library.dispatchEvent(new Event("change"));

export const exists = (id) => summaries.has(id);
export const listed = () => [...summaries.values()].filter(titleOf).sort((a, b) => b.updated - a.updated);
export const inMemory = () => [...opened.values()];

export async function loadLibrary() {
  for (const summary of await readSummaries()) summaries.set(summary.id, summary);
}

// It is stored once something is written in it.
export const newConversation = () => track(new Conversation(newSummary()));

export async function openConversation(id) {
  if (opened.has(id)) return opened.get(id);
  const parts = await readParts(id);
  return opened.get(id) ?? track(new Conversation(summaries.get(id), parts));
}

// A whole conversation from elsewhere. Returns whether it was stored.
export function addConversation(conversation) {
  conversation.summary.preview = conversation.preview();
  track(conversation);
  announce();
  return save(...conversation.records());
}

export async function deleteConversation(id) {
  forget(id);
  announce();
  await save({ table: "conversations", key: id });
  saveAgain(); // there may be room now
}

function track(conversation) {
  summaries.set(conversation.id, conversation.summary);
  opened.set(conversation.id, conversation);
  conversation.addEventListener("summary", announce);
  return conversation;
}

function forget(id) {
  const conversation = opened.get(id);
  if (conversation) conversation.deleted = true;
  conversation?.running?.stop();
  opened.delete(id);
  summaries.delete(id);
}

listeners.onRemoteChange = (change) => {
  const { table, key, value } = change;
  if (table !== "conversations") return opened.get(key[0])?.applyRemote(change);
  if (value) summaries.set(key, Object.assign(summaries.get(key) ?? {}, value));
  else forget(key);
  announce();
};
