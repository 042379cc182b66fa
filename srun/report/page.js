"use strict";
// Task text is only ever read with textContent and written as text nodes.
const OPENED_LOGS = 20, SHOWN_LINES = 200;
const box = document.getElementById("search"), tally = document.getElementById("tally");
const logs = Array.from(document.querySelectorAll("details.log"), (node) => ({ node, whole: node.querySelector("div") }));

function matches(log, wanted) {
  log.lines ??= Array.from(log.whole.querySelectorAll("pre"), (pre) => pre.textContent).join("\n").split("\n");
  return log.lines.filter((line) => line.toLowerCase().includes(wanted));
}

function marked(lines, wanted) {
  const pre = document.createElement("pre");
  for (const line of lines.slice(0, SHOWN_LINES)) {
    const at = line.toLowerCase().indexOf(wanted), mark = document.createElement("mark");
    mark.textContent = line.slice(at, at + wanted.length);
    pre.append(line.slice(0, at), mark, line.slice(at + wanted.length) + "\n");
  }
  if (lines.length > SHOWN_LINES) pre.append(`and ${lines.length - SHOWN_LINES} more lines`);
  return pre;
}

function show(log) {
  if (log.node.open && log.found && !log.result) log.node.append((log.result = marked(log.found, log.wanted)));
}

function search() {
  const wanted = box.value.toLowerCase();
  let lines = 0, hits = 0;
  for (const log of logs) {
    log.result?.remove();
    Object.assign(log, { result: null, wanted, found: wanted ? matches(log, wanted) : null });
    const count = log.found?.length ?? 0;
    lines += count;
    hits += count > 0;
    log.whole.hidden = Boolean(wanted);
    log.node.hidden = Boolean(wanted) && !count;
    log.node.open = count > 0 && hits <= OPENED_LOGS;
    show(log);
  }
  tally.textContent = wanted ? `Matching lines: ${lines}, in ${hits} of ${logs.length} logs` : "";
}

for (const log of logs) log.node.addEventListener("toggle", () => show(log));
box.addEventListener("input", search);
