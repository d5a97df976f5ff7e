// The list of conversations, and what can be done to one or to all of them.
import { titleOf } from "./conversation.js";
import { button, byId, element, patch, singleClick } from "./dom.js";
import { deleteConversation, library, listed, openConversation } from "./library.js";
import { report } from "./notices.js";
import { uncover } from "./panels.js";
import { direction } from "./text.js";
import { exportAll, exportMarkdown, importFile } from "./transfer.js";

let current = null;

export function markOpen(conversation) {
  current = conversation;
  draw();
}

function draw() {
  patch(byId("chat-list"), listed().map(row));
  document.title = current && titleOf(current.summary) ? `${titleOf(current.summary)} · refllm` : "refllm";
  byId("export-all").disabled = !listed().length;
}

function row(summary) {
  const { id } = summary;
  const title = titleOf(summary);
  const link = element("a", { href: `#${id}`, title, dir: direction(title), onclick: uncover }, [title]);
  const when = new Date(summary.updated).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const node = element("li", {}, [link, element("time", {}, [when])]);
  node.dataset.id = id; // keeps patch() from reusing another conversation's buttons
  if (id !== current?.id) return node;
  link.ariaCurrent = "page";
  node.append(
    button("Rename", () => rename(id)),
    button("Export", async () => exportMarkdown(await openConversation(id))),
    button("Delete", singleClick(() => remove(summary))),
  );
  return node;
}

async function rename(id) {
  const conversation = await openConversation(id);
  const name = prompt("Name of this chat", titleOf(conversation.summary));
  if (name !== null) conversation.setSummary({ name: name.trim() });
}

function remove(summary) {
  if (confirm(`Delete "${titleOf(summary)}"? This cannot be undone.`)) deleteConversation(summary.id);
}

library.addEventListener("change", draw);
byId("export-all").onclick = () => exportAll().catch((error) => report(`Nothing was exported: ${error.message}`));
byId("import").onclick = () => byId("import-file").click();
byId("import-file").onchange = async ({ target }) => {
  const [file] = target.files;
  target.value = ""; // so that the same file can be chosen again
  try {
    const count = await importFile(file);
    report(count ? `Imported ${count} ${count > 1 ? "chats" : "chat"}.` : "Those chats are all here already.");
  } catch (error) {
    report(`${file.name} was not imported: ${error.message}.`);
  }
};
