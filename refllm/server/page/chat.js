// The page's entry point. It opens the conversation that the URL's fragment names.
//
//   State   store (IndexedDB) < conversation < library; migrate and transfer bring conversations in and out
//   Server  api (HTTP) < models, and generate, which sends the turns and streams a reply
//   Views   sidebar, composer, and transcript < question, reply < markdown, tokens, editor
import { composeIn } from "./composer.js";
import { titleOf } from "./conversation.js";
import { byId } from "./dom.js";
import { hasOpenEdits } from "./editor.js";
import { exists, inMemory, library, listed, loadLibrary, newConversation, openConversation } from "./library.js";
import { migrate } from "./migrate.js";
import { wantModel } from "./models.js";
import { clearNotice, notify, report } from "./notices.js";
import { uncover } from "./panels.js";
import { markOpen } from "./sidebar.js";
import { hasUnsaved, isSaving, listeners, reasonFor, saveAgain } from "./store.js";
import { showTranscript } from "./transcript.js";
import { exportAll } from "./transfer.js";

let current = null;

function show(conversation) {
  current = conversation;
  history.replaceState(null, "", `#${conversation.id}`);
  showTranscript(conversation);
  composeIn(conversation);
  markOpen(conversation);
  wantModel(conversation.summary.model);
}

async function followUrl() {
  const { hash } = location;
  const id = hash.slice(1) || listed()[0]?.id;
  try {
    const conversation = exists(id) ? await openConversation(id) : newConversation();
    if (hash === location.hash) show(conversation);
  } catch (error) {
    report(`That chat could not be opened: ${error.message}`);
    show(newConversation());
  }
}

function saveGrowingReplies() {
  for (const conversation of inMemory()) {
    if (conversation.running) conversation.saveMessage(conversation.running.reply);
  }
}

listeners.onProblem = (reason) => {
  if (!reason) return clearNotice("storage");
  const text = `Changes are not being saved, and a reload would lose them: ${reason}.`;
  notify("storage", text, { "Export all": exportAll, "Save again": saveAgain });
};

await loadLibrary().catch((error) => listeners.onProblem(reasonFor(error)));
await migrate();
await followUrl();

byId("new-chat").onclick = () => {
  uncover();
  if (titleOf(current.summary)) history.pushState(null, ""); // so that Back returns to it
  show(newConversation());
};
byId("model").onchange = ({ target }) => {
  current.setSummary({ model: target.value });
  wantModel(target.value);
};
library.addEventListener("change", () => current.deleted && show(newConversation()));
addEventListener("hashchange", followUrl);
document.addEventListener("visibilitychange", saveGrowingReplies); // a phone discards a tab with no other event
addEventListener("beforeunload", (event) => {
  if (isSaving() || hasUnsaved() || hasOpenEdits()) event.preventDefault();
  saveGrowingReplies();
});
