// The page's view of the output. Only the lines that are in sight are elements.
"use strict";

const ROW_HEIGHT = 20;
const ROWS_IN_SIGHT = 20;
// Browsers limit an element's height.
const MOST_HEIGHT = 8e6;
const MOST_COLUMNS = 2000;

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);
const lines = data.text.split("\n").slice(0, -1);
const calls = data.calls.split("\n").slice(0, -1);
const callOfLine = new Uint32Array(lines.length);
calls.reduce((start, call, index) => {
  const end = start + parseInt(call, 10);
  callOfLine.fill(index, start, end);
  return end;
}, 0);

const nodeWidth = Math.max(...data.nodes.map((it) => it.length));

let matches = [];
let chosen = -1;
let lowerCase;

function originOf(line) {
  const [count, descriptor, pid, moment, node] = calls[callOfLine[line]].split(" ");
  return { isAlone: count === "1", isStderr: descriptor === "2", isFault: descriptor === "0", pid, moment, node };
}

// Colours are dropped. Other control characters, and changes of direction, are spelt out.
function printable(line) {
  const spell = (it) => `\\u${it.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const text = line.slice(0, MOST_COLUMNS).replace(/\x1b\[[\d;]*[mK]|\r$/g, "");
  return text.replace(/[\0-\x08\n-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, spell);
}

// A call that has flushed many lines is far from the code that made any, which its text leads to.
function commandFor(line) {
  const { isAlone, isFault, pid, moment } = originOf(line);
  const text = lines[line];
  const isFirst = !lines.some((it, index) => index < line && it === text && originOf(index).pid === pid);
  if (isAlone || isFault || !isFirst || !/^[ -~]{1,200}$/.test(text)) return data.command.join(moment);
  const pattern = text.replace(/[\\.+*?()|[\]{}^$]/g, "\\$&").replaceAll("'", "'\\''");
  return data.command.join(`'output:^${pattern}$' --pid ${pid}`);
}

function draw() {
  const { scrollTop, scrollHeight, clientHeight } = element("output");
  const share = Math.min(1, scrollTop / Math.max(1, scrollHeight - clientHeight));
  const first = Math.round(share * Math.max(0, matches.length - ROWS_IN_SIGHT));
  const rows = matches.slice(first, first + ROWS_IN_SIGHT).map((line) => {
    const { isStderr, isFault, pid, node } = originOf(line);
    const row = document.createElement("div");
    row.textContent = printable(lines[line]);
    row.dataset.origin = `${String(line + 1).padStart(String(lines.length).length)}  ${pid}`;
    if (data.nodes.length) row.dataset.origin += `  ${data.nodes[node]?.padEnd(nodeWidth)}`;
    row.classList.toggle("fault", isFault);
    row.classList.toggle("stderr", isStderr);
    row.classList.toggle("chosen", line === chosen);
    row.onclick = () => choose(line);
    return row;
  });
  element("rows").replaceChildren(...rows);
}

function choose(line) {
  chosen = line;
  element("command").textContent = commandFor(line);
  if (getSelection().isCollapsed) draw();
}

function search() {
  const wanted = element("search").value.toLowerCase();
  if (wanted) lowerCase ??= data.text.toLowerCase().split("\n");
  matches = [];
  for (let line = 0; line < lines.length; line++) {
    if (!wanted || lowerCase[line].includes(wanted)) matches.push(line);
  }
  const count = `${wanted ? `${matches.length} of ` : ""}${lines.length} line${lines.length === 1 ? "" : "s"}`;
  element("count").textContent = count + (data.leftOut ? `; ${data.leftOut} more bytes are left out` : "");
  element("height").style.height = `${Math.min(MOST_HEIGHT, matches.length * ROW_HEIGHT)}px`;
  element("output").scrollTop = 0;
  draw();
}

// The middle of the view of the nodes stays where it is.
element("zoom")?.addEventListener("input", (event) => {
  const view = element("traffic");
  const middle = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
  view.firstElementChild.style.width = `${100 * 2 ** event.target.value}%`;
  view.scrollLeft = middle * view.scrollWidth - view.clientWidth / 2;
});
element("search").oninput = search;
element("output").onscroll = draw;
element("output").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const line = step && matches[matches.indexOf(chosen) + step];
  if (line !== undefined) choose(line);
};
search();
