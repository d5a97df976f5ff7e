// Strings become text nodes. Nothing in this page is ever parsed as HTML.
export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export const byId = (id) => document.getElementById(id);

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, [label]);

// For a button that takes another's place: the second half of a double click was not meant for it.
export const singleClick = (action) => (event) => {
  if (event.detail < 2) action(event);
};

// Make the children of `parent` equal to `nodes`, from index `start` on. What has not changed stays in place,
// so that text can be selected, and buttons pressed, while more arrives.
export function patch(parent, nodes, start = 0) {
  const old = [...parent.childNodes].slice(start);
  nodes.forEach((node, i) => (old[i] ? patchNode(old[i], node) : parent.append(node)));
  for (const extra of old.slice(nodes.length)) extra.remove();
}

function patchNode(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old instanceof Text && fresh instanceof Text && fresh.data.startsWith(old.data)) {
    old.appendData(fresh.data.slice(old.length));
  } else if (old.cloneNode().isEqualNode(fresh.cloneNode())) {
    patch(old, [...fresh.childNodes]);
  } else {
    old.replaceWith(fresh);
  }
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
