// Sorts a table by the column whose heading is pressed. Numbers come before text, and empty cells last.
(() => {
  "use strict";
  const natural = new Intl.Collator("en", { numeric: true });

  function keyOf(cell) {
    const text = (cell.dataset.key ?? cell.textContent).trim();
    return { text, kind: !text ? 2 : Number.isFinite(Number(text)) ? 0 : 1 };
  }

  for (const heading of document.querySelectorAll("table.sortable th")) {
    heading.addEventListener("click", () => {
      const body = heading.closest("table").tBodies[0], before = heading.getAttribute("aria-sort");
      const order = before ? (before === "ascending" ? "descending" : "ascending") : heading.dataset.first ?? "ascending";
      for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", order);
      const rows = Array.from(body.rows, (row) => ({ row, ...keyOf(row.cells[heading.cellIndex]) })), sign = order === "ascending" ? 1 : -1;
      rows.sort((a, b) => a.kind - b.kind || sign * (a.kind ? natural.compare(a.text, b.text) : a.text - b.text));
      body.append(...rows.map((each) => each.row));
    });
  }
})();
