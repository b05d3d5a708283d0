// What must answer at once, and what only the browser knows. A pick is a site as interp writes it: NAME.LAYER[.UNIT]@AT.
const positionOf = (label) => String(label).match(/\((\d+)\)$/)?.[1];
let latest = {};

window.interp = {
  // The figure says what its cells are: a layer's units, each layer's heads, or each layer's tokens.
  clicked({ x, y }, { layout: { meta } }) {
    if ("layer" in meta) return `${meta.site}.${meta.layer}.${x}@${meta.at}`;
    if (meta.site === "head") return `head.${y}.${x}@all`;
    return positionOf(x) && `${meta.site}.${y}@${positionOf(x)}`;
  },

  outlined(figure, pick) {
    if (!pick || !figure?.data?.length) return dash_clientside.no_update;
    const [place, at] = pick.split("@");
    const [, layer, unit] = place.split(".");
    const { type, x: labels, y: layers } = figure.data[0];
    const x = labels.findIndex((label) => (unit ? String(label) === unit : positionOf(label) === at));
    const y = layers.indexOf(Number(layer));
    const look =
      type === "bar"
        ? { yref: "paper", y0: 0, y1: 1, layer: "below", fillcolor: "#e6ebf0", line: { width: 0 } }
        : { y0: y - 0.5, y1: y + 0.5, line: { color: "#009e73", width: 3 } };
    const others = (figure.layout.shapes ?? []).filter(({ name }) => name !== "pick");
    const shapes = [...others, { type: "rect", name: "pick", x0: x - 0.5, x1: x + 0.5, ...look }];
    return { ...figure, layout: { ...figure.layout, shapes } };
  },

  // Writes the state into the address, and says of each card whether it is up to date.
  remembered(names, cards, values) {
    latest = Object.fromEntries(names.map((name, index) => [name, values[index]]));
    clearTimeout(interp.writing);
    // Browsers refuse many changes of the address in a row, as typing would make.
    interp.writing = setTimeout(() => {
      const { tab, ...state } = latest;
      history.replaceState(null, "", `#${encodeURIComponent(JSON.stringify(state))}`);
    }, 150);
    const agrees = (asked, current) =>
      Object.entries(asked ?? {}).every(([name, value]) => JSON.stringify(current[name]) === JSON.stringify(value));
    return cards.map((card) => {
      const request = latest[`${card}-request`];
      return agrees(request?.form, latest) && agrees(request?.origins, latest.origins);
    });
  },
};

const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) return document.querySelector("#sweep")?.click();
  const plot = event.target.matches(".figure[tabindex]") && event.target.querySelector(".js-plotly-plot");
  if (!plot?.data?.length) return;
  const card = event.target.closest("section").id.replace("-card", "");
  if (event.key === "Enter") return document.querySelector(`#${card}-add:not([hidden])`)?.click();
  if (!(event.key in STEPS)) return;
  event.preventDefault();
  // The first key picks the cell that the finding is about.
  const [picked, lead] = ["pick", "lead"].map((wanted) => plot.layout.shapes?.find(({ name }) => name === wanted));
  const [right, up] = picked ? STEPS[event.key] : [0, 0];
  const { x0, y0 } = picked ?? lead;
  const { type, x, y } = plot.data[0];
  const point = { x: x[x0 + 0.5 + right], y: type === "bar" ? 0 : y[y0 + 0.5 + up] };
  const pick = point.x !== undefined && point.y !== undefined && interp.clicked(point, plot);
  if (pick) dash_clientside.set_props(`${card}-pick`, { data: pick });
});

document.addEventListener("click", ({ target }) => {
  if (target.id === "copy") navigator.clipboard.writeText(latest.sites.join(" "));
  if (!["joint", "rest"].includes(target.id)) return;
  // These two answer far down the page.
  const card = document.querySelector(`#${target.id}-card`);
  const observer = new MutationObserver(() => {
    card.scrollIntoView({ behavior: "smooth", block: "nearest" });
    if (card.dataset.state !== "busy") observer.disconnect();
  });
  observer.observe(card, { attributeFilter: ["data-state"] });
  card.scrollIntoView({ behavior: "smooth", block: "nearest" });
});

addEventListener("pagehide", () => latest.tab && navigator.sendBeacon(`leave${location.search}`, latest.tab));

const TROUBLES = {
  gone: "The explorer's server does not answer. Start it again and reload this page: its address keeps your work.",
  restarted: "The explorer was started again, with a new token. Reload this page, which asks for it and keeps your work.",
  failed: "The explorer failed to answer, so what this page shows may be out of date. Reload it.",
};

// When a request fails, Dash leaves the page as it was, and its old numbers would pass for the answer.
const fetched = window.fetch;
window.fetch = async (address, ...rest) => {
  const report = (text) => {
    if (!String(address).includes("_dash-")) return;
    document.querySelector("#gone")?.remove();
    document.body.prepend(Object.assign(document.createElement("p"), { id: "gone", className: "mistake", role: "alert", textContent: text }));
  };
  const response = await fetched(address, ...rest).catch((error) => {
    report(TROUBLES.gone);
    throw error;
  });
  // A proxy answers for a server that has gone with a status from 502 to 504.
  if (response.status >= 502) report(TROUBLES.gone);
  else if (response.status === 403) report(TROUBLES.restarted);
  else if (response.status >= 400) report(TROUBLES.failed);
  return response;
};
