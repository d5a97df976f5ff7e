// The Markdown that chat models write, as DOM nodes. HTML in it stays text, and a picture becomes a link.
import { element } from "./dom.js";

const MAX_DEPTH = 12;
const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
// Lengths are bounded, so that a run of unclosed markers cannot take quadratic time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,2000}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<url>(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "[^"]*")?\)/,
    /(?<bare>https?:\/\/[^\s<>()]*[^\s<>().,;:!?'"*])/,
    /\*\*(?<strong>\S.{0,2000}?)(?<!\s)\*\*(?!\*)/,
    /~~(?<del>\S.{0,2000}?)~~/,
    /\*(?<em>[^\s*](?:[^*]|\*\*){0,2000}?)(?<!\s)\*(?!\*)/,
    /(?<!\w)_(?<underscored>[^\s_][^_]{0,2000})(?<!\s)_(?!\w)/,
  ].map((pattern) => pattern.source).join("|"),
  "gs",
);

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader takes its block's lines off the front of `lines`.
function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push((depth < MAX_DEPTH && readerFor(lines) || paragraph)(lines, depth));
    else lines.shift();
  }
  return nodes;
}

function readerFor([line, next = ""]) {
  if (FENCE.test(line)) return codeBlock;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  return line.includes("|") && TABLE_RULE.test(next) ? table : null;
}

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function paragraph(lines) {
  const own = [lines.shift(), ...takeWhile(lines, (line) => line.trim() && !readerFor(lines))];
  return element("p", {}, inline(own.join("\n").trim()));
}

function codeBlock(lines) {
  const [, indent, fence] = lines.shift().match(FENCE);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const code = takeWhile(lines, (line) => !closes(line)).map((line) => dedent(line, indent.length));
  lines.shift();
  return element("pre", {}, [element("code", {}, [code.join("\n")])]);
}

function heading(lines) {
  const [, marks, title] = lines.shift().match(HEADING);
  return element(`h${marks.length}`, {}, inline(title));
}

function rule(lines) {
  lines.shift();
  return element("hr");
}

function quote(lines, depth) {
  const inside = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(inside, depth + 1));
}

function list(lines, depth) {
  const [, indent, start] = lines[0].match(ITEM);
  const items = [];
  for (let item; (item = lines[0]?.match(ITEM)) && !item[2] === !start && !RULE.test(lines[0]); ) {
    const first = lines.shift().slice(item[0].length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length);
    items.push(element("li", {}, blocks([first, ...rest.map((line) => dedent(line, item[0].length))], depth + 1)));
  }
  return start ? element("ol", { start }, items) : element("ul", {}, items);
}

function table(lines) {
  const [head] = lines.splice(0, 2);
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
  };
  const body = takeWhile(lines, (line) => line.includes("|"));
  return element("table", {}, [row("th", head), ...body.map((line) => row("td", line))]);
}

function inline(text, depth = 0) {
  const nodes = [];
  let end = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(INLINE) : []) {
    nodes.push(text.slice(end, match.index), span(match, depth + 1));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span(match, depth) {
  const { escaped, code, label, url, bare, strong, del, em, underscored } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (url || bare) {
    const link = { href: url ?? bare, title: url ?? bare, target: "_blank", rel: "noopener noreferrer" };
    return /^(https?|mailto):/i.test(link.href) ? element("a", link, [label || link.href]) : match[0];
  }
  return element(strong ? "strong" : del ? "del" : "em", {}, inline(strong ?? del ?? em ?? underscored, depth));
}
