// Plain text, and its direction.
import { element } from "./dom.js";

const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;

// By most words. dir="auto" goes by the first letter, and so misreads Arabic that opens with "Python".
export function direction(text) {
  if (!RIGHT_TO_LEFT.test(text)) return "ltr";
  const words = text.match(/[\p{L}\p{M}]+/gu) ?? [];
  const nRightToLeft = words.filter((word) => RIGHT_TO_LEFT.test(word)).length;
  return 2 * nRightToLeft >= words.length ? "rtl" : "ltr";
}

export function plainText(text) {
  const paragraphs = text.split(/(?<=\n\n)/);
  return paragraphs.map((part) => element("div", { className: "plain", dir: direction(part) }, [part]));
}
