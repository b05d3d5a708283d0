// What must answer at once, and what only the browser knows. A pick is a site as interp writes it: NAME.LAYER[.UNIT]@AT.
const positionOf = (label) => String(label).match(/\((\d+)\)$/)?.[1];
const byId = (id) => document.getElementById(id);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
// The trace of bars or boxes whose customdata are sites. A heatmap has none.
const namedTrace = (figure) => figure.data.find(({ type, customdata }) => type === "bar" && customdata);
const reveal = (card) => byId(`${card}-card`).scrollIntoView({ block: "nearest" });
// The button that fills each pane, and the pane in which each button answers.
const BUTTON_OF = { graph: "explain", heatmap: "sweep", tokens: "tokens" };
const PANE_OF = { explain: "graph", sweep: "heatmap", joint: "set", rest: "set" };
// The tab's state, by the names that it has in the address.
let latest = {};

function withNodeMarked(figure, pick) {
  const data = figure.data.map((trace) => {
    if (trace.name !== "nodes") return { ...trace, opacity: !pick || Object.values(trace.meta).includes(pick) ? 1 : 0.5 };
    const isPicked = trace.customdata.map((name) => name === pick);
    const line = { color: isPicked.map((is) => (is ? "black" : "#666666")), width: isPicked.map((is) => (is ? 3 : 0.8)) };
    return { ...trace, marker: { ...trace.marker, line } };
  });
  return { ...figure, data };
}

function outlineOf(figure, pick) {
  const bars = namedTrace(figure);
  if (bars) {
    const index = bars.customdata.indexOf(pick);
    const [along, across] = bars.orientation === "h" ? "xy" : "yx";
    const band = { [`${along}ref`]: "paper", [`${along}0`]: 0, [`${along}1`]: 1, [`${across}0`]: index - 0.5, [`${across}1`]: index + 0.5 };
    return { ...band, visible: index >= 0, layer: "below", fillcolor: "#e6ebf0", line: { width: 0 } };
  }
  const [place, at] = pick.split("@");
  const [, layer, unit] = place.replace(/^encoder\./, "").split(".");
  const { x: labels, y: layers } = figure.data[0];
  const x = labels.findIndex((label) => (unit ? String(label) === unit : positionOf(label) === at));
  const y = layers.indexOf(Number(layer));
  return { x0: x - 0.5, x1: x + 0.5, y0: y - 0.5, y1: y + 0.5, visible: x >= 0, line: { color: "#009e73", width: 3 } };
}

window.interp = {
  // A bar or a box carries its site. A heatmap says which kind of site its cells are.
  clicked(point, { layout: { meta } }) {
    if (!point || point.customdata || !meta?.site) return point?.customdata;
    if (meta.site.endsWith("head")) return `${meta.site}.${point.y}.${point.x}@all`;
    return positionOf(point.x) && `${meta.site}.${point.y}@${positionOf(point.x)}`;
  },

  marked(figure, pick) {
    if (!figure?.data?.length) return dash_clientside.no_update;
    if (namedTrace(figure)?.name === "nodes") return withNodeMarked(figure, pick);
    const others = (figure.layout.shapes ?? []).filter(({ name }) => name !== "pick");
    const shapes = pick ? [...others, { type: "rect", name: "pick", ...outlineOf(figure, pick) }] : others;
    return { ...figure, layout: { ...figure.layout, shapes } };
  },

  // Gives the request for the details of a site that was picked in a card.
  selected(card, pick, request) {
    if (!pick) return dash_clientside.no_update;
    byId("selection").scrollTop = 0;
    setTimeout(() => byId("node-card").querySelector("header").scrollIntoView({ block: "nearest" }), 100);
    return { pair: request.pair, form: request.form, site: pick, of: card };
  },

  // A pane that is opened by its tab is filled, if it is empty or out of date.
  opened(pane) {
    const card = BUTTON_OF[pane];
    const isCurrent = latest[`${card}-request`] && byId(`${card}-stale`).hidden;
    if (card && !isCurrent && interp.pressed !== card) setTimeout(() => byId(card).click());
    interp.pressed = null;
    if (card) scrollTo(0, 0);
    return `${pane}-pane`;
  },

  // Writes the state into the address, and says of each card whether it is up to date.
  remembered(names, cards, values) {
    latest = Object.fromEntries(names.map((name, index) => [name, values[index] ?? null]));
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

  // Among saved results, a circuit's node opens under its graph.
  revealNode() {
    setTimeout(() => byId("node-shown")?.firstElementChild?.scrollIntoView({ block: "center" }));
  },
};

// The keyboard.

const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

function pickAfterStep(plot, pick, [right, up]) {
  const sites = namedTrace(plot)?.customdata;
  if (sites) return sites[pick ? sites.indexOf(pick) + right - up : 0];
  // In a heatmap, the first key picks the cell that the finding is about.
  const [picked, lead] = ["pick", "lead"].map((wanted) => plot.layout.shapes?.find(({ name }) => name === wanted));
  const { x0, y0 } = picked ?? lead;
  const { x, y } = plot.data[0];
  const point = { x: x[x0 + 0.5 + (picked ? right : 0)], y: y[y0 + 0.5 + (picked ? up : 0)] };
  return point.x !== undefined && point.y !== undefined && interp.clicked(point, plot);
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Enter" && (event.ctrlKey || event.metaKey)) return byId("sweep")?.click();
  if (key === "Enter" && !event.shiftKey && !event.isComposing && target.matches("#texts textarea:not(#context)")) {
    event.preventDefault();
    return byId(byId("explain").hidden ? "sweep" : "explain").click();
  }
  const plot = target.matches(".figure[tabindex]") && target.querySelector(".js-plotly-plot");
  if (!plot?.data?.length) return;
  // `latest` lags behind while cards are busy, so the page itself is asked whether a site is selected.
  if (key === "Enter") return byId("node-card").dataset.state !== "empty" && byId("add").click();
  if (!(key in STEPS)) return;
  event.preventDefault();
  const store = target.closest("section").id.replace("-card", "-pick");
  const pick = pickAfterStep(plot, latest[store], STEPS[key]);
  if (pick) dash_clientside.set_props(store, { data: pick });
});

// Clicks that need no callback.

function showAnswerOf(button) {
  if (latest.pane !== PANE_OF[button]) {
    interp.pressed = button;
    dash_clientside.set_props("pane", { value: PANE_OF[button] });
  }
  if (PANE_OF[button] !== "set") return;
  // The set's pane has two cards, and a card has its full height only once it is done.
  const card = byId(`${button}-card`);
  const observer = new MutationObserver(() => {
    reveal(button);
    if (card.dataset.state !== "busy") observer.disconnect();
  });
  observer.observe(card, { attributeFilter: ["data-state"] });
  setTimeout(() => reveal(button), 100);
}

// Shows a message in a corner of the window. A mistake stays until it is clicked.
function tell(text, kind) {
  const corner = byId("messages") ?? document.body.appendChild(element("div", { id: "messages" }));
  const message = element("p", { textContent: text, className: kind, role: kind === "mistake" ? "alert" : "status" });
  message.onclick = () => message.remove();
  if (kind === "finding") setTimeout(message.onclick, 10_000);
  return corner.appendChild(message);
}

async function keep(button) {
  const working = tell(button.id.endsWith("-save") ? "Saving…" : `Making the ${button.textContent}…`, "progress");
  working.prepend(element("progress"));
  button.disabled = true;
  try {
    const body = JSON.stringify({ tab: latest.tab, button: button.id });
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(`keep${location.search}`, { method: "POST", headers, body });
    if (!response.ok) throw new Error(`the server answered with the status ${response.status}`);
    const name = response.headers.get("Content-Disposition")?.split("filename=")[1];
    const { text, kind } = name ? { text: `Downloaded ${name}.`, kind: "finding" } : await response.json();
    if (name) element("a", { href: URL.createObjectURL(await response.blob()), download: name }).click();
    tell(text, kind);
  } catch (error) {
    tell(`${button.textContent} failed: ${error.message}.`, "mistake");
  } finally {
    working.remove();
    button.disabled = false;
  }
}

document.addEventListener("click", ({ target }) => {
  if (target.id === "copy") navigator.clipboard.writeText(latest.sites.join(" "));
  if (target.id === "new") byId("clean").focus();
  if (target.id in PANE_OF) showAnswerOf(target.id);
  if (target.matches(".keep, #report")) keep(target);
  if (target.closest("#loading-status, .notice")) target.closest("p").hidden = true;
  if (target.id === "paste" || !target.closest("#loading > div, #loading > summary")) byId("loading")?.removeAttribute("open");
  const node = target.closest("[data-node]")?.dataset.node;
  if (node) dash_clientside.set_props("explain-pick", { data: node });
});

// A term is explained while the pointer rests on it, or after a tap.
document.addEventListener("mouseover", ({ target }) => {
  byId("meaning")?.remove();
  if (!target.dataset?.meaning) return;
  const tip = document.body.appendChild(element("p", { id: "meaning", role: "tooltip", textContent: target.dataset.meaning }));
  const { left, top, bottom } = target.getBoundingClientRect();
  tip.style.left = `${Math.min(left, innerWidth - tip.offsetWidth - 24)}px`;
  tip.style.top = `${bottom + tip.offsetHeight + 8 < innerHeight ? bottom + 4 : top - tip.offsetHeight - 4}px`;
});

addEventListener("pagehide", () => latest.tab && navigator.sendBeacon(`leave${location.search}`, latest.tab));

// The connection to the server.

const TROUBLES = {
  gone: "The explorer's server does not answer. This page goes on as soon as it is back, and its address keeps your work.",
  restarted: "The explorer was started again, with a new token. Reload this page, which asks for it and keeps your work.",
  failed: "The explorer failed to answer, so what this page shows may be out of date. Reload it.",
};
const RETRY_MILLISECONDS = 1000;

function report(trouble) {
  if (byId("gone")?.textContent === TROUBLES[trouble]) return;
  byId("gone")?.remove();
  document.body.prepend(element("p", { id: "gone", className: "mistake", role: "alert", textContent: TROUBLES[trouble] }));
}

// When a request fails, Dash leaves the page as it was, and its old numbers would pass for the answer. So the page says
// so, and a request that did not reach the server is sent again until it does.
const fetched = window.fetch;
window.fetch = async (address, options = {}) => {
  if (!String(address).includes("_dash-")) return fetched(address, options);
  // The server draws a graph as wide as there is room for it.
  const headers = { ...options.headers, "X-Room": byId("main")?.clientWidth ?? "" };
  for (;;) {
    const response = await fetched(address, { ...options, headers }).catch(() => null);
    // A proxy answers for a server that has gone with a status from 502 to 504.
    if (response && response.status < 502) {
      if (byId("gone")?.textContent === TROUBLES.gone) byId("gone").remove();
      if (response.status >= 400) report(response.status === 403 ? "restarted" : "failed");
      return response;
    }
    report("gone");
    await new Promise((resume) => setTimeout(resume, RETRY_MILLISECONDS));
  }
};
