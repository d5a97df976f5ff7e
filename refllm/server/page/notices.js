// Messages under the header. Each topic has at most one, which stays until it is cleared.
import { button, byId, element } from "./dom.js";

const notices = new Map();

// `actions` maps a button's label to what it does.
export function notify(topic, text, actions = {}) {
  if (notices.get(topic)?.firstChild.textContent === text) return; // or a screen reader would repeat it
  clearNotice(topic);
  const buttons = Object.entries(actions).map(([label, action]) => button(label, action));
  const notice = element("div", { className: `notice ${topic}` }, [element("span", {}, [text]), ...buttons]);
  notices.set(topic, notice);
  byId("notices").append(notice);
}

// A notice about something that has happened, which the user can dismiss.
export function report(text, actions = {}) {
  clearNotice("report");
  notify("report", text, { ...actions, Dismiss: () => clearNotice("report") });
}

export function clearNotice(topic) {
  notices.get(topic)?.remove();
  notices.delete(topic);
}
