// The images that wait for the next message: chosen, pasted or dropped, and kept as data: URLs.
import { byId, element } from "./dom.js";

// Every turn sends them all again, so a large photo is shrunk to what the model can use.
const MAX_BYTES = 2 ** 20;
const MAX_PIXELS = 4096 * 32 * 32;
const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp"];

const tray = byId("attachments");
const warning = byId("attach-error");
let reading = Promise.resolve(); // files join the tray in the order in which they were given

export const picture = (src) => element("img", { src, alt: "Attached image" });

export function allowImages(allowed) {
  byId("attach").hidden = !allowed;
}

export const imagesRead = () => reading;

export function takeImages() {
  const urls = [...tray.querySelectorAll("img")].map((image) => image.src);
  tray.replaceChildren();
  warning.textContent = "";
  return urls;
}

export function contentOf({ content, images }) {
  if (!images?.length) return content;
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file); // upright, and an error if it is no image
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  if (scale === 1 && file.size <= MAX_BYTES && TYPES.includes(file.type)) {
    const reader = new FileReader();
    await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }).readAsDataURL(file));
    return reader.result;
  }
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const pen = element("canvas", { width, height }).getContext("2d");
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return pen.canvas.toDataURL("image/jpeg", 0.92);
}

async function attach(file) {
  try {
    const button = element("button", { type: "button", title: `Remove ${file.name}` }, [picture(await dataUrl(file))]);
    button.ariaLabel = button.title;
    button.onclick = () => button.remove();
    tray.append(button);
  } catch {
    warning.textContent = `${file.name} is damaged, or is not an image.`;
  }
}

function receive(files, event) {
  if (!files.length) return;
  event.preventDefault();
  const allowed = !byId("attach").hidden;
  warning.textContent = allowed ? "" : "This server takes no images: it was started without --mmproj.";
  for (const file of allowed ? files : []) reading = reading.then(() => attach(file));
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = (event) => {
  receive([...event.target.files], event);
  event.target.value = ""; // so that the same file can be chosen again
  byId("input").focus();
};
// Office programs copy a picture of the text along with it.
byId("input").onpaste = (event) => {
  if (!event.clipboardData.types.includes("text/plain")) receive([...event.clipboardData.files], event);
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => receive([...event.dataTransfer.files], event);
