"use strict";
const byId = (id) => document.getElementById(id);
const table = byId("runs");
const scroller = table.parentElement;
const rows = [...table.tBodies[0].rows];
const headings = [...table.tHead.rows[0].cells];
const [search, verdict, more, follow] = ["search", "verdict", "more", "follow"].map(byId);
const names = new Intl.Collator(undefined, { numeric: true });
const runs = [...document.querySelectorAll(".run")];

// "100 µs" and "100us" are the same word.
function plain(text) {
  return text.toLowerCase().replace(/[µμ]/g, "u").replace(/(\d) +(v|[munp]?s)\b/g, "$1$2");
}

// A number matches whole, so that 22 finds neither 220 nor 1.22. Four digits or more may start a date.
function pattern(word) {
  const before = /^\d/.test(word) ? "(?<!\\d|\\d\\.)" : "";
  const after = /(?<!\d)\d{1,3}$/.test(word) ? "(?!\\d|\\.\\d)" : "";
  return new RegExp(before + word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + after);
}

function filter() {
  const patterns = plain(search.value).split(/\s+/).map(pattern);
  for (const row of rows) {
    const words = plain(`${row.dataset.words}, ${row.dataset.verdict}`);
    const suits = !verdict.value || row.dataset.verdict === verdict.value;
    byId(row.dataset.run).hidden = row.hidden = !(suits && patterns.every((each) => each.test(words)));
  }
  const shown = rows.filter((row) => !row.hidden);
  byId("shown").textContent = shown.length < rows.length ? `${shown.length} of ${rows.length} runs` : "";
  headings.forEach((heading, column) => {
    const empty = column > 1 && !shown.some((row) => row.cells[column].textContent);
    if (heading.hidden !== empty) [heading, ...rows.map((row) => row.cells[column])].forEach((cell) => (cell.hidden = empty));
  });
  tellOfHiddenColumns();
}

function tellOfHiddenColumns() {
  const edge = scroller.getBoundingClientRect().left + scroller.clientWidth + 3;
  const beyond = headings.filter((heading) => !heading.hidden && heading.getBoundingClientRect().right > edge).length;
  scroller.classList.toggle("cut", beyond > 0);
  more.hidden = !beyond && !scroller.scrollLeft;
  more.textContent = beyond ? `${beyond} more column${beyond > 1 ? "s" : ""} →` : "← First columns";
}

function scrollOn() {
  const step = 0.8 * (scroller.clientWidth - headings[0].offsetWidth);
  scroller.scrollLeft = scroller.classList.contains("cut") ? scroller.scrollLeft + step : 0;
}

function sort(heading, order) {
  headings.forEach((each) => each.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", order);
  const sign = order === "ascending" ? 1 : -1;
  rows.sort((...pair) => {
    const [a, b] = pair.map((row) => row.cells[heading.cellIndex]);
    // Empty cells, NaN and bounds come last in both directions.
    const isEmpty = (cell) => !cell.textContent || (cell.classList.contains("number") && !cell.dataset.number);
    if (isEmpty(a) || isEmpty(b)) return isEmpty(a) - isEmpty(b);
    if (a.dataset.number) return sign * (a.dataset.number - b.dataset.number);
    return sign * names.compare(a.textContent, b.textContent);
  });
  table.tBodies[0].append(...rows);
}

function reveal(hash) {
  const run = runs.find((each) => `#${each.id}` === hash);
  if (!run) return;
  if (run.hidden) {
    search.value = verdict.value = "";
    filter();
  }
  run.open = true;
}

// What the reader has done is kept over Back and over a reload. Runs may be added meanwhile, so the
// place is the last part that starts above the window, and not a number of pixels.
const KEY = `kelpiex report ${location.pathname}`;

function remember() {
  const sorted = headings.find((heading) => heading.hasAttribute("aria-sort"));
  const parts = [...document.querySelectorAll("header, section[id], .run:not([hidden])")];
  const part = parts.findLast((each) => each.getBoundingClientRect().top <= 0);
  sessionStorage[KEY] = JSON.stringify({
    filters: [search.value, verdict.value],
    sorted: sorted && [sorted.textContent, sorted.getAttribute("aria-sort")],
    folds: [...document.querySelectorAll("details")].map((each) => [each.id, each.open]),
    scroller: [scroller.scrollLeft, scroller.scrollTop],
    place: part && [part.id, part.getBoundingClientRect().top],
    focus: document.activeElement.id,
  });
}

function restore(state, reloaded) {
  search.value = state.filters[0];
  verdict.value = [...verdict.options].some((each) => each.value === state.filters[1]) ? state.filters[1] : "";
  const sorted = headings.find((heading) => heading.textContent === state.sorted?.[0]);
  if (sorted) sort(sorted, state.sorted[1]);
  for (const [id, open] of state.folds) byId(id)?.toggleAttribute("open", open);
  filter();
  scroller.scrollTo(...state.scroller);
  if (!reloaded) return;
  if (state.focus) byId(state.focus)?.focus({ preventScroll: true });
  const part = state.place && byId(state.place[0]);
  if (part) scrollBy(0, part.getBoundingClientRect().top - state.place[1]);
}

search.addEventListener("input", filter);
verdict.addEventListener("change", filter);
more.addEventListener("click", scrollOn);
scroller.addEventListener("scroll", tellOfHiddenColumns);
addEventListener("resize", tellOfHiddenColumns);
for (const heading of headings) {
  heading.addEventListener("click", () => sort(heading, heading.getAttribute("aria-sort") === "ascending" ? "descending" : "ascending"));
}
addEventListener("click", (event) => reveal(event.target.closest("a")?.hash));
addEventListener("beforeprint", () => {
  const folded = runs.filter((run) => !run.open);
  folded.forEach((run) => (run.open = true));
  for (const image of document.images) image.loading = "eager";
  addEventListener("afterprint", () => folded.forEach((run) => (run.open = false)), { once: true });
});
filter();

if (follow) {
  let lastUse = 0;
  for (const type of ["keydown", "pointerdown", "wheel", "touchmove"]) addEventListener(type, () => (lastUse = Date.now()), { passive: true });
  // A reload would close the list of verdicts, or cut into typing and scrolling.
  const isInUse = () => Date.now() - lastUse < (document.activeElement === verdict ? 5000 : 1000);
  setInterval(() => follow.checked && !isInUse() && location.reload(), 1000 * document.body.dataset.reloadS);
}

const reloaded = performance.getEntriesByType("navigation")[0]?.type === "reload";
if (!reloaded) reveal(location.hash);
addEventListener("pagehide", () => {
  remember();
  history.scrollRestoration = follow ? "manual" : "auto";
});
// Last, since a browser may refuse its storage to a local file.
if (sessionStorage[KEY] && performance.getEntriesByType("navigation")[0]?.type !== "navigate") restore(JSON.parse(sessionStorage[KEY]), reloaded);
