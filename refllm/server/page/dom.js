// Strings become text nodes. Nothing in this page is ever parsed as HTML.
export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export const byId = (id) => document.getElementById(id);
