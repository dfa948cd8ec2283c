// The table of runs, and the live section. It follows figures.js in one script.
const table = byId("runs");
const scroller = table.parentElement;
const rows = [...table.tBodies[0].rows];
const headings = [...table.tHead.rows[0].cells];
const [search, verdict, more, follow] = ["search", "verdict", "more", "follow"].map(byId);
const names = new Intl.Collator(undefined, { numeric: true });
const runs = [...document.querySelectorAll(".run")];

// "100 µs" and "100us" are the same word, and so are "měření" and "mereni" however the accents are stored.
function plain(text) {
  return text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/\p{M}|°/gu, "")
    .replace(/μ/g, "u")
    .replace(/[−–]/g, "-")
    .replace(/(\d),(?=\d)/g, "$1.")
    .replace(/(\d) +([vck]|[munp]?[sw])(?![\p{L}\d])/gu, "$1$2")
    .replace(/(?<!\p{L})(m|minus|neg)(?=[\d.]+c(?!\p{L}))/gu, "-");
}

// A number matches whole and with its sign, so that 22 finds neither 220, 1.22 nor -22, and 0C not S0C.
// After a letter a hyphen may only part two words, unless a temperature follows. Four digits may start a date.
function pattern(word) {
  const sign = /^[\d.]+c$/.test(word) ? "(?<!(?<!\\d)-)" : "(?<!(?<![\\p{L}\\d])-)";
  const program = "(?<!s(?=[0-3](?:[ct](?!\\p{L})|s[0-3]))|s[0-3]s)";
  const before = /^\d/.test(word) ? `(?<!\\d|\\d\\.)${sign}${program}` : "";
  const after = /(?<!\d)\d{1,3}$/.test(word) ? "(?!\\d|\\.\\d)" : "";
  return new RegExp(before + word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + after, "u");
}

// A scan variable such as temperature_c has its unit in its name.
const wordsOf = (row) => plain(`${row.dataset.words}, ${row.dataset.verdict}`.replace(/_([a-z]{1,2}) (-?[\d.]+)(?=,)/gi, "$&$1"));
const words = new Map(rows.map((row) => [row, wordsOf(row)]));
const shownRows = () => rows.filter((row) => !row.hidden);

// The table grows as it is scrolled.
const FIRST_ROWS = Number(scroller.dataset.firstRows);
let nLaidOut;

function layOut(n) {
  nLaidOut = n;
  shownRows().forEach((row, i) => row.classList.toggle("later", i >= n));
}

function grow() {
  const isNearEnd = scroller.scrollTop + 2 * scroller.clientHeight > scroller.scrollHeight;
  if (isNearEnd && nLaidOut < rows.length) layOut(nLaidOut + FIRST_ROWS);
}

function filter() {
  const patterns = plain(search.value).split(/\s+/).map(pattern);
  for (const row of rows) {
    const suits = !verdict.value || row.dataset.verdict === verdict.value;
    const hidden = !(suits && patterns.every((each) => each.test(words.get(row))));
    if (row.hidden !== hidden) byId(row.dataset.run).hidden = row.hidden = hidden;
  }
  layOut(FIRST_ROWS);
  const shown = shownRows();
  const count = `${shown.length} of ${rows.length} runs`;
  const terms = [search.value.trim() && `"${search.value.trim()}"`, verdict.value && `the verdict "${verdict.value}"`];
  byId("filtered").hidden = shown.length === rows.length;
  byId("filtered").textContent = `Filtered by ${terms.filter(Boolean).join(" and ")}: ${count} are listed. The data sheet and the figures across runs are of all runs.`;
  byId("shown").textContent = shown.length < rows.length ? count : "";
  headings.forEach((heading, column) => {
    const empty = column > 1 && !shown.some((row) => row.cells[column].firstChild);
    if (heading.hidden !== empty) [heading, ...rows.map((row) => row.cells[column])].forEach((cell) => (cell.hidden = empty));
  });
  tellOfHiddenColumns();
}

// The rows and columns on show, with all digits. An error and a remark each get a column of their own.
function downloadTable() {
  const shown = shownRows();
  const columns = headings.filter((heading) => !heading.hidden).flatMap((heading) => {
    const cells = shown.map((row) => row.cells[heading.cellIndex]);
    const name = heading.textContent + (heading.dataset.units ? ` [${heading.dataset.units}]` : "");
    if (!heading.classList.contains("number")) return [[name, ...cells.map((cell) => cell.textContent)]];
    const numbers = (key) => cells.map((cell) => (key in cell.dataset ? Number(cell.dataset[key]) : null));
    // A bound or a NaN is no number, and is told in words.
    const remarks = cells.map((cell) => ("number" in cell.dataset ? cell.querySelector("small") : cell)?.textContent);
    const further = [[`${name} error`, ...numbers("error")], [`${name} remark`, ...remarks]];
    return [[name, ...numbers("number")], ...further.filter((column) => column.slice(1).some(Boolean))];
  });
  download(shown.length < rows.length ? "runs, filtered" : "runs", columns[0].map((_, row) => columns.map((column) => column[row])));
}

function fillIn(run) {
  const text = byId(`about-${run.id}`);
  // Until something follows it, it may have arrived only in part.
  if (!text?.nextSibling) return;
  run.insertAdjacentHTML("beforeend", text.textContent);
  text.remove();
}

function unfold(run) {
  fillIn(run);
  run.open = true;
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
  layOut(FIRST_ROWS);
}

function reveal(hash) {
  const link = hash?.startsWith("#row-") && byId(hash.slice(1));
  if (link) {
    layOut(Math.max(nLaidOut, shownRows().indexOf(link.closest("tr")) + FIRST_ROWS));
    setTimeout(() => link.focus({ preventScroll: true })); // Firefox does not move the focus along
  }
  const run = runs.find((each) => `#${each.id}` === hash);
  if (!run) return;
  if (run.hidden) {
    search.value = verdict.value = "";
    filter();
  }
  unfold(run);
}

// What the reader has done is kept over Back and over a reload. Runs may be added meanwhile, so the
// place is the last part that starts above the window, and not a number of pixels.
const KEY = `kelpiex report ${location.pathname}`;

const CONTROLS = "a, button, input, select, summary, [tabindex]";

// Most controls have no id, so one is known by its number within the nearest part that has.
function focused() {
  const control = document.activeElement;
  const part = control.closest("[id]");
  const caret = control === search && [search.selectionStart, search.selectionEnd];
  return part && [part.id, [...part.querySelectorAll(CONTROLS)].indexOf(control), caret];
}

function refocus([id, number, caret]) {
  (number < 0 ? byId(id) : byId(id)?.querySelectorAll(CONTROLS)[number])?.focus({ preventScroll: true });
  if (caret) search.setSelectionRange(...caret);
}

function remember() {
  const sorted = headings.find((heading) => heading.hasAttribute("aria-sort"));
  const parts = [...document.querySelectorAll("header, section[id], .run:not([hidden])")];
  const part = parts.findLast((each) => each.getBoundingClientRect().top <= 0);
  sessionStorage[KEY] = JSON.stringify({
    filters: [search.value, verdict.value],
    sorted: sorted && [sorted.textContent, sorted.getAttribute("aria-sort")],
    folds: [...document.querySelectorAll("details")].map((each) => [each.id, each.open]),
    nLaidOut,
    scroller: [scroller.scrollLeft, scroller.scrollTop],
    place: part && [part.id, part.getBoundingClientRect().top],
    focus: focused(),
    clock: live && { writtenS, loadedS, skewS },
  });
}

function restore(state, reloaded) {
  search.value = state.filters[0];
  verdict.value = [...verdict.options].some((each) => each.value === state.filters[1]) ? state.filters[1] : "";
  const sorted = headings.find((heading) => heading.textContent === state.sorted?.[0]);
  if (sorted) sort(sorted, state.sorted[1]);
  for (const [id, open] of state.folds) {
    if (open && byId(id)) unfold(byId(id));
    else byId(id)?.removeAttribute("open");
  }
  filter();
  layOut(state.nLaidOut ?? FIRST_ROWS);
  scroller.scrollTo(...state.scroller);
  if (!reloaded) return;
  // A page that changed between two loads has just been written, whatever this computer's clock says.
  if (live && state.clock) skewS = state.clock.writtenS !== writtenS && loadedS - state.clock.loadedS < 3 ? loadedS - writtenS : state.clock.skewS;
  if (live) tellOfAge();
  if (state.focus) {
    refocus(state.focus);
    // A browser clears the focus when it comes to the # of the address.
    addEventListener("load", () => refocus(state.focus));
  }
  const part = state.place && byId(state.place[0]);
  if (part) scrollBy(0, part.getBoundingClientRect().top - state.place[1]);
}

const live = byId("live");
const [writtenS, loadedS] = [Number(live?.dataset.writtenS), Date.now() / 1000];
const stated = live && { state: byId("state").textContent, alarm: byId("alarm").textContent };
let skewS = 0;

function duration(seconds) {
  const [size, unit] = [[86400, "days"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= 2 * each) ?? [1, "s"];
  return `${Math.floor(Math.max(0, seconds) / size)} ${unit}`;
}

// A killed command leaves its last page behind, so only the browser can tell.
function tellOfAge() {
  const [nowS, limitS] = [Date.now() / 1000 - skewS, 4 * live.dataset.heartbeatS];
  let { state, alarm } = stated;
  if (loadedS - skewS - writtenS > limitS) {
    state = "Not updated";
    alarm = "The command no longer writes this page. It has ended, or cannot reach the folder. Start kelpiex reprocess --watch again.";
  } else if (nowS - writtenS > limitS) [state, alarm] = ["Paused", ""];
  byId("state").textContent = state;
  Object.assign(byId("alarm"), { textContent: alarm, hidden: !alarm });
  const file = live.dataset.lastFileS && `The last file is ${duration(nowS - live.dataset.lastFileS)} old. `;
  byId("ages").textContent = `${file}This page is ${duration(nowS - writtenS)} old.`;
}

byId("download").addEventListener("click", downloadTable);
addEventListener("toggle", ({ target }) => target.open && fillIn(target), true);
search.addEventListener("input", filter);
verdict.addEventListener("change", filter);
more.addEventListener("click", scrollOn);
scroller.addEventListener("scroll", tellOfHiddenColumns);
scroller.addEventListener("scroll", grow);
addEventListener("resize", tellOfHiddenColumns);
for (const heading of headings) {
  heading.addEventListener("click", () => sort(heading, heading.getAttribute("aria-sort") === "ascending" ? "descending" : "ascending"));
}
addEventListener("click", (event) => reveal(event.target.closest("a")?.hash));
addEventListener("beforeprint", () => {
  const folded = runs.filter((run) => !run.open && !run.hidden);
  folded.forEach(unfold);
  addEventListener("afterprint", () => folded.forEach((run) => (run.open = false)), { once: true });
});
filter();

if (live) {
  let lastUse = 0;
  for (const type of ["keydown", "pointerdown", "wheel", "touchmove"]) addEventListener(type, () => (lastUse = Date.now()), { passive: true });
  // A reload would close the list of verdicts or a figure, or cut into typing and scrolling.
  const isInUse = () => document.readyState !== "complete" || enlarged.open || Date.now() - Math.max(lastUse, lastPointed + 1000) < (document.activeElement === verdict ? 5000 : 1000);
  setInterval(() => follow.checked && !isInUse() && location.reload(), 1000 * live.dataset.reloadS);
  setInterval(tellOfAge, 1000);
  tellOfAge();
}

const reloaded = performance.getEntriesByType("navigation")[0]?.type === "reload";
if (!reloaded) reveal(location.hash);
addEventListener("pagehide", () => {
  remember();
  history.scrollRestoration = follow ? "manual" : "auto";
});
addEventListener("DOMContentLoaded", () => {
  runs.filter((run) => run.open).forEach(fillIn);
  // Last, since a browser may refuse its storage to a local file.
  if (sessionStorage[KEY] && performance.getEntriesByType("navigation")[0]?.type !== "navigate") restore(JSON.parse(sessionStorage[KEY]), reloaded);
});
performance.mark("usable");
