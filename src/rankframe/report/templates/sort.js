// Cells with a data-key sort by that number, with NaN last in both directions. Others sort by text.
function compareCells(first, second, direction) {
  if (!("key" in first.dataset)) {
    return direction * first.textContent.localeCompare(second.textContent);
  }
  const firstKey = parseFloat(first.dataset.key);
  const secondKey = parseFloat(second.dataset.key);
  if (isNaN(firstKey) || isNaN(secondKey)) {
    return isNaN(firstKey) - isNaN(secondKey);
  }
  return direction * (firstKey - secondKey);
}

function sortRows(body, columnIndex, direction) {
  const rows = [...body.rows];
  rows.sort((first, second) =>
    compareCells(first.cells[columnIndex], second.cells[columnIndex], direction));
  body.append(...rows);
}

for (const table of document.querySelectorAll("table.sortable")) {
  const headers = table.tHead.querySelectorAll("th[data-column]");
  for (const header of headers) {
    // A button makes the header operable by keyboard.
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    header.addEventListener("click", () => {
      const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of headers) other.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      sortRows(table.tBodies[0], header.dataset.column, direction);
    });
  }
}
