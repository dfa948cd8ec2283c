"use strict";
// The figures: the value under the pointer, the large view, and their data. figure_data.py describes the numbers.
const byId = (id) => document.getElementById(id);
const [enlarged, pointed] = ["enlarged", "pointed"].map(byId);
const unpacked = new WeakMap();
let lastPointed = 0;

function panelsOf(figure) {
  if (!figure.dataset.numbers) return [];
  if (!unpacked.has(figure)) {
    const bytes = Uint8Array.from(atob(figure.dataset.numbers), (letter) => letter.charCodeAt(0));
    unpacked.set(figure, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json());
  }
  return unpacked.get(figure);
}

// A spreadsheet would run text that starts like a formula, so that gets an apostrophe.
function csvCell(cell) {
  if (typeof cell !== "string") return cell ?? "";
  return cell && `"${(/^\s*[=+\-@]/.test(cell) ? "'" : "") + cell.replaceAll('"', '""')}"`;
}

function download(name, rows) {
  const text = "\ufeff" + rows.map((row) => row.map(csvCell).join(",") + "\r\n").join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = `${name.replace(/[^\p{L}\p{M}\d=+-]+/gu, "_").slice(0, 120)}.csv`;
  link.click();
}

// A record is a list of [heading, value]: one line of the CSV file, or what the pointer is told.
function pointRecord(panel, series, i) {
  const on = (axis, value) => [axis.label, axis.names.find(([place]) => place === value)?.[1] ?? value];
  const further = Object.entries(series.further).map(([heading, values]) => [heading, values[i]]);
  return [...(series.label ? [["series", series.label]] : []), on(panel.x, series.x[i]), on(panel.y, series.y[i]), ...further];
}

function cellRecord({ x, y, map }, i) {
  const width = map.x.cells.length;
  return [[y.label, map.y.cells[Math.floor(i / width)]], [x.label, map.x.cells[i % width]], [map.label, map.values[i]]];
}

async function downloadFigure(figure) {
  const records = (await panelsOf(figure)).flatMap((panel) => [
    ...(panel.map?.values.map((_, i) => cellRecord(panel, i)) ?? []),
    ...panel.series.flatMap((series) => series.x.map((_, i) => pointRecord(panel, series, i))),
  ]);
  // Two axes may have one label.
  const lines = records.map((record) => record.reduce((line, [heading, value]) => line.set(line.has(heading) ? `${heading} (2)` : heading, value), new Map()));
  const headings = [...new Set(lines.flatMap((line) => [...line.keys()]))];
  download(figure.dataset.name ?? nameOf(figure), [headings, ...lines.map((line) => headings.map((each) => line.get(each)))]);
}

function nameOf(figure) {
  return [figure.closest(".run")?.querySelector("summary b"), figure.firstChild].filter(Boolean).map((each) => each.textContent).join(" ");
}

// From 0 at the axis's start to 1 at its end.
function shareOf({ stops }, value) {
  const sign = Math.sign(stops.at(-1) - stops[0]);
  const next = stops.findIndex((stop) => sign * stop > sign * value);
  const i = next < 0 ? stops.length - 2 : Math.max(next - 1, 0);
  return (i + (value - stops[i]) / (stops[i + 1] - stops[i])) / (stops.length - 1);
}

// The cell under the pointer, or the nearest point. Along a curve, the distance in x counts most.
function* candidates(panel, image, pointerX, pointerY) {
  const [left, top, right, bottom] = panel.box.map((share, i) => (i % 2 ? image.top + share * image.height : image.left + share * image.width));
  if (pointerX < left || pointerX > right || pointerY < top || pointerY > bottom) return;
  const toX = (value) => left + shareOf(panel.x, value) * (right - left);
  const toY = (value) => bottom - shareOf(panel.y, value) * (bottom - top);
  if (panel.map) {
    const [xs, ys] = [panel.map.x.edges.map(toX), panel.map.y.edges.map(toY)];
    const cell = (edges, at) => edges.findIndex((edge, i) => (edge - at) * (edges[i + 1] - at) <= 0);
    const [col, row] = [cell(xs, pointerX), cell(ys, pointerY)];
    const [x, y] = [(xs[col] + xs[col + 1]) / 2, (ys[row] + ys[row + 1]) / 2];
    if (col >= 0 && row >= 0) yield { distance: 0, x, y, record: () => cellRecord(panel, row * (xs.length - 1) + col) };
    return;
  }
  for (const series of panel.series) {
    for (const [i, value] of series.y.entries()) {
      const [x, y] = [toX(series.x[i]), toY(value)];
      if (value === null || series.x[i] === null || x < left - 1 || x > right + 1) continue;
      const place = { x, y: Math.min(Math.max(y, top), bottom) };
      yield { distance: Math.hypot(4 * (x - pointerX), place.y - pointerY), ...place, record: () => pointRecord(panel, series, i) };
    }
  }
}

function spoken([heading, value]) {
  const text = typeof value === "number" && !Number.isInteger(value) ? Number(value.toPrecision(6)) : (value ?? "no data");
  return heading === "series" ? text : `${heading}: ${text}`;
}

let pointing;
async function point(event) {
  pointing = event;
  const image = event && document.elementFromPoint(event.clientX, event.clientY)?.closest("figure img");
  const panels = image ? await panelsOf(image.parentElement) : [];
  if (pointing !== event) return;
  const found = panels.flatMap((panel) => [...candidates(panel, image.getBoundingClientRect(), event.clientX, event.clientY)]);
  pointed.hidden = !found.length;
  if (!found.length) return;
  lastPointed = Date.now();
  const { x, y, record } = found.reduce((best, each) => (each.distance < best.distance ? each : best));
  const home = enlarged.open ? enlarged : document.body; // a dialog lies above all else
  if (pointed.parentElement !== home) home.append(pointed);
  const [marker, value] = pointed.children;
  value.textContent = record().map(spoken).join("\n");
  const above = event.clientY - value.offsetHeight - 18;
  const left = Math.min(event.clientX + 14, document.documentElement.clientWidth - value.offsetWidth - 4);
  Object.assign(value.style, { left: `${left}px`, top: `${above > 0 ? above : event.clientY + 24}px` });
  Object.assign(marker.style, { left: `${x}px`, top: `${y}px` });
}

function enlarge(figure) {
  const copy = figure.cloneNode(true);
  const image = copy.querySelector("img");
  image.style.setProperty("--aspect", image.getAttribute("width") / image.getAttribute("height"));
  copy.dataset.name = nameOf(figure);
  enlarged.querySelector("div").replaceChildren(copy);
  pointed.hidden = true;
  enlarged.showModal();
}

function showCode(figure) {
  if (!enlarged.open) enlarge(figure);
  const copy = enlarged.querySelector("figure");
  const code = copy.querySelector("code") ?? copy.appendChild(document.createElement("code"));
  Object.assign(code, { className: "code", textContent: figure.dataset.code });
  code.scrollIntoView({ block: "nearest" });
  getSelection().selectAllChildren(code);
}

for (const type of ["pointermove", "pointerdown"]) addEventListener(type, point, { passive: true });
addEventListener("pointercancel", () => point(null)); // a finger has begun to scroll
addEventListener("scroll", () => point(pointing), { capture: true, passive: true });
enlarged.addEventListener("close", () => {
  pointed.hidden = true;
  enlarged.querySelector("div").replaceChildren();
});
addEventListener("click", ({ target }) => {
  if (target.matches(".tools button")) ({ enlarge, csv: downloadFigure, python: showCode })[target.className](target.closest("figure"));
});
