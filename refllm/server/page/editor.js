// Editing a message in its place.
import { button, element, singleClick } from "./dom.js";
import { thumbnails } from "./images.js";
import { direction } from "./text.js";

const editors = new Set(); // for each one that is open, a function that says whether it has changes

export const hasOpenEdits = () => [...editors].some((isChanged) => isChanged());

// `actions` maps a button's label to a function of the new {content, images}.
export function edit(article, { content, images = [] }, actions) {
  const opener = document.activeElement;
  const field = element("textarea", { value: content, ariaLabel: "Edited text", dir: direction(content) });
  const tray = element("div", { className: "thumbnails" });
  const isChanged = () => field.value !== content;
  const saves = Object.entries(actions).map(([label, action]) => {
    const save = () => {
      close();
      action({ content: field.value, images });
    };
    return button(label, singleClick(save));
  });
  const footer = element("footer", {}, [...saves, button("Cancel", singleClick(close))]);
  const editor = element("div", { className: "editor" }, [tray, field, footer]);

  function setImages(urls) {
    images = urls;
    tray.replaceChildren(...thumbnails(images, setImages));
    refuseEmpty();
  }

  function refuseEmpty() {
    for (const save of saves) save.disabled = !field.value.trim() && !images.length;
  }

  function close() {
    editors.delete(isChanged);
    editor.remove();
    opener.focus();
  }

  field.oninput = refuseEmpty;
  editor.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) saves[0].click();
    if (event.key === "Escape" && (!isChanged() || confirm("Discard the changes?"))) close();
  };
  editors.add(isChanged);
  setImages(images);
  article.append(editor);
  field.focus();
}
