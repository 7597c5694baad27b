// Simple Markdown as DOM nodes. Text only ever becomes text nodes, so no reply can bring markup, or load anything.

const DEEPEST = 8; // quotes and lists within each other
const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^(#{1,6}) (.*)/;
const RULE = /^(-{3,}|\*{3,}|_{3,})\s*$/;
const QUOTE = /^> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) /;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-:| ]+$/;
// Spans are bounded, so that many openings with no closing take linear time.
const SPAN =
  /`([^`\n]{1,500})`|\*\*(?=\S)(.{1,500}?)\*\*(?!\*)|(?<![\w*])\*([^*\s][^*\n]{0,500}?)(?<!\s)\*|\[([^[\]\n]{1,200})\]\((https?:\/\/[^\s()]{1,1000})\)/g;

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

// Blocks that have not changed are left alone, so that text can be selected while more arrives.
export function showMarkdown(parent, text) {
  const wanted = blocks(text.split(/\r?\n/), 0);
  const shown = [...parent.children];
  wanted.forEach((block, index) => {
    if (!shown[index]) parent.append(block);
    else if (!shown[index].isEqualNode(block)) shown[index].replaceWith(block);
  });
  shown.slice(wanted.length).forEach((block) => block.remove());
}

function blocks(lines, depth) {
  const nodes = [];
  let at = 0;
  const takeWhile = (fits) => {
    const start = at;
    while (at < lines.length && fits(lines[at])) at++;
    return lines.slice(start, at);
  };
  const nests = (pattern, line) => depth < DEEPEST && pattern.exec(line);
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) {
      at++;
    } else if ((found = FENCE.exec(line))) {
      at++;
      const code = takeWhile((each) => !(each.trim().startsWith(found[2]) && /^[`~]+$/.test(each.trim())));
      at++;
      const text = code.map((each) => unindented(each, found[1].length)).join("\n");
      nodes.push(element("pre", {}, element("code", {}, text)));
    } else if ((found = HEADING.exec(line))) {
      at++;
      nodes.push(element(found[1].length < 3 ? "h2" : "h3", {}, spans(found[2])));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(element("hr"));
    } else if (nests(QUOTE, line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((found = nests(ITEM, line))) {
      at++;
      const [marker, number] = found;
      const within = " ".repeat(marker.search(/\S/) + 2);
      const rest = takeWhile((each) => !each.trim() || each.startsWith(within));
      const item = [line.slice(marker.length), ...rest.map((each) => unindented(each, marker.length))];
      const tag = number ? "ol" : "ul";
      if (nodes.at(-1)?.localName !== tag) nodes.push(element(tag));
      nodes.at(-1).append(element("li", number && { value: number }, blocks(item, depth + 1)));
    } else if (startsTable()) {
      const [head, , ...body] = takeWhile((each) => each.includes("|"));
      nodes.push(element("table", {}, row("th", head), body.map((each) => row("td", each))));
    } else {
      at++;
      const starts = (each) => FENCE.test(each) || HEADING.test(each) || nests(QUOTE, each) || nests(ITEM, each);
      const rest = takeWhile((each) => each.trim() && !starts(each) && !startsTable());
      nodes.push(element("p", {}, spans([line, ...rest].join("\n"))));
    }
  }
  return nodes;
}

function unindented(line, most) {
  return line.slice(Math.min(most, line.search(/[^ ]|$/)));
}

function row(tag, line) {
  const cells = line.trim().replace(/^\||\|$/g, "").split("|");
  return element("tr", {}, cells.map((cell) => element(tag, {}, spans(cell.trim()))));
}

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const found of text.matchAll(SPAN)) {
    const [whole, code, strong, emphasis, label, href] = found;
    nodes.push(text.slice(end, found.index));
    if (code) nodes.push(element("code", {}, code));
    else if (href) nodes.push(element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label));
    else nodes.push(element(strong ? "strong" : "em", {}, spans(strong ?? emphasis)));
    end = found.index + whole.length;
  }
  return [...nodes, text.slice(end)];
}
