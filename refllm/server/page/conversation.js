// One conversation. Every change to it is saved, and announced with an event. Its records are:
//
//   summary   {id, name, preview, model, updated}; `name` is the user's, and `preview` the first words
//   draft     {text, images}, not sent yet; an image is a data: URL
//   question  {id, role: "user", content, images}; ids rise with time, and give the order
//   reply     {id, role: "assistant", versions, shown, error, refused}; Regenerate adds a version
//   version   {content, reasoning, tokens, model, speed, ending}; tokens.js describes a token
import { save, saveAgain } from "./store.js";

const PREVIEW_LENGTH = 80;

export function newSummary() {
  const [high, low] = crypto.getRandomValues(new Uint32Array(2)); // randomUUID needs HTTPS
  return { id: high.toString(36) + low.toString(36), name: "", preview: "", model: null, updated: Date.now() };
}

export const titleOf = (summary) => summary.name || summary.preview;
export const shownVersion = (reply) => reply.versions[reply.shown];

export const newVersion = (fields) => ({
  content: "",
  reasoning: "",
  tokens: [],
  model: null,
  speed: "",
  ending: "",
  ...fields,
});

// Events: "summary", "draft", and "message", whose detail is the id of one that came, changed or went.
export class Conversation extends EventTarget {
  running = null; // {reply, progress, stop()} while a reply is being written
  deleted = false;

  constructor(summary, { messages = [], draft = { text: "", images: [] } } = {}) {
    super();
    this.id = summary.id;
    this.summary = summary;
    this.messages = messages;
    this.draft = draft;
  }

  find(id) {
    return this.messages.find((message) => message.id === id);
  }

  before(message) {
    return this.messages.filter(({ id }) => id < message.id);
  }

  after(message) {
    return this.messages.find(({ id }) => id > message.id);
  }

  add(fields) {
    const message = { id: Math.max(Date.now(), (this.messages.at(-1)?.id ?? 0) + 1), ...fields };
    this.put(message);
    return message;
  }

  put(message) {
    this.#place(message.id, message);
    this.saveMessage(message);
    this.#touch();
  }

  async remove(message) {
    if (this.running?.reply === message) this.running.stop();
    this.#place(message.id, undefined);
    this.#touch();
    await this.#save({ table: "messages", key: [this.id, message.id] });
    saveAgain(); // there may be room now
  }

  saveMessage(message) {
    if (!this.messages.includes(message)) return; // removed while it was being written
    this.#save({ table: "messages", key: [this.id, message.id], value: message });
  }

  announce(id) {
    this.dispatchEvent(new CustomEvent("message", { detail: id }));
  }

  setDraft(field, value) {
    this.draft[field] = value;
    this.#save({ table: "drafts", key: [this.id, field], value });
    this.dispatchEvent(new Event("draft"));
    if (!this.messages.length) this.#touch();
  }

  setSummary(fields) {
    Object.assign(this.summary, fields);
    this.#save({ table: "conversations", key: this.id, value: this.summary });
    this.dispatchEvent(new Event("summary"));
  }

  // A change to a message or to the draft, which another tab has saved.
  applyRemote({ table, key: [, id], value }) {
    if (table === "drafts") {
      this.draft[id] = value;
      this.dispatchEvent(new Event("draft"));
    } else if (this.running?.reply.id !== id) {
      this.#place(id, value);
    }
  }

  // The changes that would store all of it.
  records() {
    return [
      { table: "conversations", key: this.id, value: this.summary },
      ...this.messages.map((value) => ({ table: "messages", key: [this.id, value.id], value })),
      ...Object.entries(this.draft).map(([field, value]) => ({ table: "drafts", key: [this.id, field], value })),
    ];
  }

  // Empty only if there is nothing to keep.
  preview() {
    const question = this.messages.find(({ role }) => role === "user");
    const text = (question?.content ?? this.draft.text).trim().replace(/\s+/g, " ");
    if (text) return [...text.slice(0, 2 * PREVIEW_LENGTH)].slice(0, PREVIEW_LENGTH).join("");
    return this.messages.length || this.draft.images.length ? "Untitled" : "";
  }

  #place(id, message) {
    this.messages = this.messages.filter((other) => other.id !== id);
    if (message) this.messages.push(message);
    this.messages.sort((a, b) => a.id - b.id);
    this.announce(id);
  }

  #touch() {
    this.setSummary({ preview: this.preview(), updated: Date.now() });
  }

  async #save(change) {
    if (!this.deleted) await save(change);
  }
}
