// Where the next message is written. Its text and pictures are the open conversation's draft.
import { byId, singleClick } from "./dom.js";
import { answer } from "./generate.js";
import { dataUrl, thumbnails } from "./images.js";
import { refreshModels, takesImages } from "./models.js";
import { uncover } from "./panels.js";
import { direction } from "./text.js";
import { scrollToEnd } from "./transcript.js";

const input = byId("input");
const warning = byId("attach-error");
const touchScreen = matchMedia("(pointer: coarse)"); // its keyboard has no Shift+Enter for a new line
let conversation = null;
let shownImages = null;
let reading = Promise.resolve(); // files join the draft in the order in which they were given

export function composeIn(next) {
  conversation = next;
  conversation.addEventListener("draft", draw);
  conversation.addEventListener("message", draw);
  warning.textContent = "";
  input.disabled = false;
  draw();
  if (!touchScreen.matches) input.focus();
}

function draw() {
  const { draft, running } = conversation;
  if (input.value !== draft.text) input.value = draft.text;
  input.dir = direction(draft.text);
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (draft.images === shownImages) return;
  shownImages = draft.images;
  byId("attachments").replaceChildren(...thumbnails(draft.images, (rest) => conversation.setDraft("images", rest)));
}

async function send() {
  const target = conversation;
  await reading;
  const { text, images } = target.draft;
  if (target.running || !(text.trim() || images.length)) return;
  const question = target.add({ role: "user", content: text, images });
  target.setDraft("text", "");
  target.setDraft("images", []);
  warning.textContent = "";
  uncover();
  scrollToEnd();
  navigator.storage?.persist(); // asks the browser not to evict the chats when the disk runs low
  answer(target, question);
}

function receive(files, event) {
  if (!files.length) return;
  event.preventDefault();
  const target = conversation;
  reading = reading.then(() => attach(files, target));
}

async function attach(files, target) {
  warning.textContent = "";
  if (!takesImages()) await refreshModels(); // the server may just have been restarted for this
  if (!takesImages()) {
    warning.textContent = "This model takes no images: the server was started without its --mmproj.";
    return;
  }
  for (const file of files) {
    const url = await dataUrl(file).catch(() => null);
    if (url) target.setDraft("images", [...target.draft.images, url]);
    else warning.textContent = `${file.name} is damaged, or is not an image.`;
  }
}

byId("send").onclick = singleClick(send);
byId("stop").onclick = singleClick(() => conversation.running?.stop());
input.oninput = () => conversation.setDraft("text", input.value);
input.onkeydown = (event) => {
  const confirmsInput = event.isComposing || event.keyCode === 229; // Safari marks an IME's Enter only by the code
  if (event.key !== "Enter" || event.shiftKey || confirmsInput || touchScreen.matches) return;
  event.preventDefault();
  send();
};

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = (event) => {
  receive([...event.target.files], event);
  event.target.value = ""; // so that the same file can be chosen again
  input.focus();
};
// Office programs copy a picture of the text along with it.
input.onpaste = (event) => {
  if (!event.clipboardData.types.includes("text/plain")) receive([...event.clipboardData.files], event);
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => receive([...event.dataTransfer.files], event);
