"use strict";
const table = document.getElementById("runs");
const rows = [...table.tBodies[0].rows];
const headings = [...table.tHead.rows[0].cells];
const search = document.getElementById("search");
const verdict = document.getElementById("verdict");
const names = new Intl.Collator(undefined, { numeric: true });

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = row.textContent.toLowerCase();
    const suits = !verdict.value || row.dataset.verdict === verdict.value;
    row.hidden = !(suits && words.every((word) => text.includes(word)));
    document.getElementById(row.dataset.run).hidden = row.hidden;
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").textContent = shown < rows.length ? `${shown} of ${rows.length} runs` : "";
}

function sort(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headings.forEach((each) => each.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  rows.sort((...pair) => {
    const [a, b] = pair.map((row) => row.cells[heading.cellIndex]);
    // Empty cells come last in both directions.
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
    if (a.dataset.number) return sign * (a.dataset.number - b.dataset.number);
    return sign * names.compare(a.textContent, b.textContent);
  });
  table.tBodies[0].append(...rows);
}

function open(id) {
  const run = document.getElementById(id);
  if (run) run.open = true;
}

search.addEventListener("input", filter);
verdict.addEventListener("change", filter);
headings.forEach((heading) => heading.addEventListener("click", () => sort(heading)));
rows.forEach((row) => row.querySelector("a").addEventListener("click", () => open(row.dataset.run)));
open(location.hash.slice(1));
filter();
