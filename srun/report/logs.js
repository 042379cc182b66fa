// The search, and the way to a place in a log. Task text is only ever read and written as text nodes.
(() => {
  "use strict";
  const OPENED_LOGS = 20, SHOWN_HITS = 100, CONTEXT_LINES = 2;
  const box = document.getElementById("search"), tally = document.getElementById("tally");
  if (!box) return;
  const logs = Array.from(document.querySelectorAll("details.log"), (node) => ({ node, whole: node.querySelector(".text") }));

  // Each run is a list of lines between two gaps.
  function runsOf(log) {
    const runs = [[]];
    for (const block of log.whole.children) {
      if (block.tagName !== "PRE") runs.push([]);
      else block.textContent.replace(/\n$/, "").split("\n").forEach((text, row) => runs.at(-1).push({ text, block, row }));
    }
    return runs;
  }

  function hitsIn(log, pattern) {
    const hits = [];
    for (const run of (log.runs ??= runsOf(log))) run.forEach((line, at) => pattern.test(line.text) && hits.push({ run, at }));
    return hits;
  }

  function rowOf(line, pattern) {
    const row = document.createElement("div"), number = document.createElement("button"), text = document.createElement("span");
    Object.assign(number, { type: "button", textContent: Number(line.block.dataset.line) + line.row, title: "Show in the log" });
    number.addEventListener("click", () => reveal(line));
    line.text.split(pattern).forEach((part, at) => text.append(at % 2 ? Object.assign(document.createElement("mark"), { textContent: part }) : part));
    row.append(number, text);
    return row;
  }

  function addResults(log) {
    const hits = log.hits.slice(log.told, (log.told += SHOWN_HITS));
    for (const { run, at } of hits) {
      const joins = log.last?.run === run && log.last.stop >= at - CONTEXT_LINES, stop = at + CONTEXT_LINES + 1;
      if (log.last && !joins) log.result.append(document.createElement("hr"));
      log.result.append(...run.slice(joins ? log.last.stop : Math.max(0, at - CONTEXT_LINES), stop).map((line) => rowOf(line, log.pattern)));
      log.last = { run, stop };
    }
    if (log.told >= log.hits.length) return;
    const more = Object.assign(document.createElement("button"), { type: "button", className: "more", textContent: `Show more: ${log.hits.length - log.told} are left` });
    more.addEventListener("click", () => { more.remove(); addResults(log); log.result.focus({ preventScroll: true }); });
    log.result.append(more);
  }

  function show(log) {
    if (!log.node.open || !log.hits || log.result) return;
    log.node.append((log.result = Object.assign(document.createElement("div"), { className: "text hits", tabIndex: 0 })));
    addResults(log);
  }

  function search() {
    const pattern = box.value && new RegExp(`(${box.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
    let lines = 0, found = 0;
    for (const log of logs) {
      log.result?.remove();
      if (!log.hits) log.wasOpen = log.node.open;
      Object.assign(log, { result: null, last: null, told: 0, pattern, hits: pattern ? hitsIn(log, pattern) : null });
      const count = log.hits?.length ?? 0;
      lines += count;
      found += count > 0;
      log.whole.hidden = Boolean(pattern);
      log.node.hidden = Boolean(pattern) && !count;
      log.node.open = pattern ? count > 0 && found <= OPENED_LOGS : log.wasOpen;
      show(log);
    }
    tally.textContent = pattern ? `Matching lines: ${lines}, in ${found} of ${logs.length} logs. ` : "";
    document.getElementById("uncovered")?.toggleAttribute("hidden", !pattern);
    if (!pattern) openAtErrors();
  }

  // Most of the room goes to the lines above, which lead to it. Blocks in view must have their true size first.
  function scrollTo(block, boxOf) {
    const text = block.closest(".text"), before = block.previousElementSibling;
    for (const each of [before?.previousElementSibling, before, block, block.nextElementSibling]) each?.classList.add("laid-out");
    text.scrollTop += boxOf().bottom - text.getBoundingClientRect().top - text.clientHeight * 0.8;
  }

  function scrollToAnchor(anchor) {
    scrollTo(anchor.closest("pre") ?? anchor, () => anchor.getBoundingClientRect());
  }

  function open(node) {
    box.value = "";
    search();
    const details = node.closest("details");
    details.open = true;
    details.classList.add("laid-out");
    details.scrollIntoView();
    details.querySelector(".text").focus({ preventScroll: true });
  }

  function reveal({ block, row, text }) {
    open(block);
    const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT), range = document.createRange();
    let offset = block.textContent.split("\n", row).reduce((sum, line) => sum + line.length + 1, 0);
    while (walker.nextNode() && offset >= walker.currentNode.length) offset -= walker.currentNode.length;
    const node = walker.currentNode;
    range.setStart(node, Math.min(offset, node.length));
    range.setEnd(node, Math.min(offset + text.length, node.length));
    getSelection().removeAllRanges();
    getSelection().addRange(range);
    scrollTo(block, () => range.getBoundingClientRect());
  }

  function openAtErrors() {
    for (const anchor of document.querySelectorAll("details.log[open] [id^=blamed]")) {
      anchor.closest("details").classList.add("laid-out");
      scrollToAnchor(anchor);
    }
  }

  for (const link of document.querySelectorAll('a[href^="#blamed"]')) {
    link.addEventListener("click", (event) => {
      const anchor = document.getElementById(link.hash.slice(1));
      event.preventDefault();
      open(anchor);
      scrollToAnchor(anchor);
    });
  }
  for (const log of logs) {
    log.node.addEventListener("toggle", () => {
      show(log);
      const anchor = log.node.open && !log.hits && !log.whole.scrollTop && !log.whole.querySelector(".laid-out") && log.whole.querySelector("[id^=blamed]");
      if (anchor) scrollToAnchor(anchor);
    });
  }
  box.addEventListener("input", search);
  openAtErrors();
})();
