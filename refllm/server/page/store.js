// The browser's database (IndexedDB), which all tabs share. conversation.js describes the records.
//
// A change is {table, key, value}. Without a value it deletes the record; in "conversations", all that belongs
// to it too. Each message is a record of its own, so that saving a growing reply rewrites no pictures, and two
// tabs do not overwrite each other's turns.

export const VERSION = 1;
const PARTS = ["messages", "drafts"]; // keyed by [conversation id, own id]
const TABLES = ["conversations", ...PARTS];

const otherTabs = new BroadcastChannel(`refllm.${VERSION}`);
const unsaved = new Map(); // changes that failed, by table and key
let savesUnderWay = 0; // those that wait behind a large picture would not outlive the page
const database = open();

export const listeners = {
  onRemoteChange(change) {},
  onProblem(reason) {}, // with null once everything is saved again
};

export const hasUnsaved = () => unsaved.size > 0;
export const isSaving = () => savesUnderWay > 0;

const partsOf = (id) => IDBKeyRange.bound([id], [id, []]); // an array sorts after every other key

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function open() {
  const request = indexedDB.open("refllm", VERSION);
  request.onupgradeneeded = () => TABLES.forEach((table) => request.result.createObjectStore(table));
  const opened = await resultOf(request);
  opened.onversionchange = () => opened.close(); // or this tab would block a newer page's upgrade
  return opened;
}

export async function readSummaries() {
  return resultOf((await database).transaction("conversations").objectStore("conversations").getAll());
}

export async function readParts(id) {
  const transaction = (await database).transaction(PARTS);
  const [messages, text, images] = await Promise.all([
    resultOf(transaction.objectStore("messages").getAll(partsOf(id))),
    resultOf(transaction.objectStore("drafts").get([id, "text"])),
    resultOf(transaction.objectStore("drafts").get([id, "images"])),
  ]);
  return { messages, draft: { text: text ?? "", images: images ?? [] } };
}

// All of the changes or none. Returns whether they were saved.
export async function save(...changes) {
  const nameOf = ({ table, key }) => `${table} ${key}`;
  savesUnderWay++;
  try {
    await commit(changes);
  } catch (error) {
    for (const change of changes) unsaved.set(nameOf(change), change);
    listeners.onProblem(reasonFor(error));
    return false;
  } finally {
    savesUnderWay--;
  }
  for (const change of changes) {
    otherTabs.postMessage(change);
    unsaved.delete(nameOf(change));
    if (change.table === "conversations" && !change.value) forgetUnsaved(change.key);
  }
  if (!hasUnsaved()) listeners.onProblem(null);
  return true;
}

// One by one, so that a picture that still does not fit holds up nothing else.
export const saveAgain = () => Promise.all([...unsaved.values()].map((change) => save(change)));

function forgetUnsaved(id) {
  for (const [name, { key }] of unsaved) if (key[0] === id) unsaved.delete(name);
}

async function commit(changes) {
  const transaction = (await database).transaction(TABLES, "readwrite");
  for (const { table, key, value } of changes) {
    if (value !== undefined) {
      transaction.objectStore(table).put(value, key);
      continue;
    }
    transaction.objectStore(table).delete(key);
    if (table === "conversations") PARTS.forEach((part) => transaction.objectStore(part).delete(partsOf(key)));
  }
  transaction.commit(); // at once, since the page may be closing
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

export function reasonFor(error) {
  const reasons = {
    QuotaExceededError: "the browser's storage is full; delete some chats",
    VersionError: "a newer refllm has used this browser's storage, which is left as it is",
    InvalidStateError: "the browser closed its storage; export this chat, then reload",
  };
  return reasons[error?.name] ?? "the browser does not allow this page to store data";
}

otherTabs.onmessage = ({ data }) => listeners.onRemoteChange(data);
