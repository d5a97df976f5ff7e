// Pictures, which are kept and sent as data: URLs.
import { button, element, singleClick } from "./dom.js";

// Every turn sends them all again, so a large photo is shrunk to what the model can use.
const MAX_BYTES = 2 ** 20;
const MAX_PIXELS = 4096 * 32 * 32;
const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp"];

export const picture = (src) => element("img", { src, alt: "Attached image" });

// Each is a button that calls `onChange` with the other pictures.
export function thumbnails(urls, onChange) {
  return urls.map((url, index) => {
    const label = `Remove picture ${index + 1}`;
    const remove = singleClick(() => onChange(urls.filter((_, other) => other !== index)));
    return button(picture(url), remove, { title: label, ariaLabel: label });
  });
}

export async function dataUrl(file) {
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
