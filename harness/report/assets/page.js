"use strict";

const CARDS_AT_A_TIME = 15;
const LIBRARY_WAIT_MS = 2000;
const LABEL_OFFSETS = [[1, -1], [1, 0], [-1, 1], [-1, 0], [-1, -1], [1, 1], [0, -1.5], [0, 1.5]];

// A level of a sweep gets plotly.js from the sweep's page. A page may not read another local file,
// so that one opens in a frame and sends it. The content security policy checks its hash.
function packedPlotly() {
  const frame = document.getElementById("library");
  if (!frame) return document.getElementById("plotly").textContent;
  return new Promise((resolve) => {
    addEventListener("message", (sent) => sent.source === frame.contentWindow && resolve(sent.data));
    frame.onload = () => setTimeout(() => showCharts("Plotly" in window), LIBRARY_WAIT_MS);
    frame.src = frame.dataset.src;
  });
}

function showCharts(shown) {
  document.getElementById("no-library")?.toggleAttribute("hidden", shown);
  for (const figure of document.querySelectorAll("figure")) figure.hidden = !shown;
}

async function loadPlotly() {
  const packed = atob(await packedPlotly());
  const bytes = new Uint8Array(packed.length).map((_, index) => packed.charCodeAt(index));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(stream).text();
  document.head.append(script);
}

// A figure names its colours as the style sheet does, so that they follow the theme.
async function draw(chart) {
  const style = getComputedStyle(document.documentElement);
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent, (key, value) =>
    key.endsWith("color") && value.startsWith("--") ? style.getPropertyValue(value).trim() : value,
  );
  const touch = matchMedia("(hover: none)").matches;
  await Plotly.react(chart, data, { ...layout, dragmode: touch ? false : "zoom" }, {
    responsive: true,
    displaylogo: false,
    displayModeBar: touch ? false : "hover",
    modeBarButtons: [["toImage", "resetScale2d"]],
  });
  chart.removeAllListeners("plotly_afterplot");
  chart.on("plotly_afterplot", () => placeLabels(chart));
  placeLabels(chart);
}

// Move each point's label to a free place that is nearest to that point, or hide it.
// Hovering still shows it.
function placeLabels(chart) {
  const labels = [...chart.querySelectorAll(".scatterlayer .textpoint")];
  if (!labels.length) return;
  const boxOf = (element) => element.getBoundingClientRect();
  const frame = boxOf(chart);
  const points = [...chart.querySelectorAll(".scatterlayer .point")].map(boxOf);
  const taken = [...points, ...[...chart.querySelectorAll(".annotation")].map(boxOf)];
  const distance = (a, b) =>
    Math.hypot(a.left + a.right - b.left - b.right, a.top + a.bottom - b.top - b.bottom) / 2;
  const overlap = (a, b) =>
    a.left < b.right + 1 && b.left < a.right + 1 && a.top < b.bottom && b.top < a.bottom;
  for (const label of labels) {
    label.style.translate = "";
    const start = boxOf(label);
    const own = points.reduce((a, b) => (distance(start, b) < distance(start, a) ? b : a));
    const fits = LABEL_OFFSETS.some(([x, y]) => {
      label.style.translate = `${x * (start.width / 2 + 11)}px ${y * (start.height / 2 + 3)}px`;
      const box = boxOf(label);
      const isNearest = points.every((other) => distance(box, other) > distance(box, own) - 0.5);
      return isNearest && box.right <= frame.right && !taken.some((other) => overlap(box, other));
    });
    label.style.visibility = fits ? "" : "hidden";
    if (fits) taken.push(boxOf(label));
  }
}

function browse(list) {
  const cards = [...list.querySelectorAll("details")];
  const [filters, search, count, more] = [".filters", "input", "output", "button"].map((name) =>
    list.querySelector(name),
  );
  let room = CARDS_AT_A_TIME;
  function show() {
    const chosen = [...filters.querySelectorAll("select")].filter((menu) => menu.selectedIndex);
    const words = search.value.toLowerCase();
    let found = 0;
    for (const card of cards) {
      const fits =
        chosen.every((menu) => card.dataset[menu.name] === menu.value) &&
        card.textContent.toLowerCase().includes(words);
      card.hidden = !fits || ++found > room;
    }
    count.value = `${found} of ${cards.length}`;
    more.hidden = found <= room;
  }
  filters.addEventListener("input", () => ((room = CARDS_AT_A_TIME), show()));
  more.addEventListener("click", () => ((room *= 3), show()));
  filters.hidden = false;
  show();
}

async function drawAll() {
  for (const chart of document.querySelectorAll(".chart")) await draw(chart);
  document.body.dataset.drawn = "true";
}

if (location.hash === "#library" && parent !== window) {
  parent.postMessage(packedPlotly(), "*");
} else {
  document.querySelectorAll(".cards").forEach(browse);
  loadPlotly().then(() => {
    showCharts("Plotly" in window);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
    return drawAll();
  });
}
