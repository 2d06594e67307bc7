"use strict";

const CARDS_AT_A_TIME = 15;

async function loadPlotly() {
  const packed = atob(document.getElementById("plotly").textContent);
  const bytes = new Uint8Array(packed.length).map((_, index) => packed.charCodeAt(index));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(stream).text();
  document.head.append(script);
}

// A figure names its colours as the style sheet does, so that they follow the theme.
function draw(chart) {
  const style = getComputedStyle(document.documentElement);
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent, (key, value) =>
    key.endsWith("color") && value.startsWith("--") ? style.getPropertyValue(value).trim() : value,
  );
  const touch = matchMedia("(hover: none)").matches;
  return Plotly.react(chart, data, { ...layout, dragmode: touch ? false : "zoom" }, {
    responsive: true,
    displaylogo: false,
    displayModeBar: touch ? false : "hover",
    modeBarButtons: [["toImage", "resetScale2d"]],
  });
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

document.querySelectorAll(".cards").forEach(browse);
loadPlotly().then(() => {
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  return drawAll();
});
