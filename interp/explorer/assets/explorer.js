// What must answer a click at once. A pick is a site as interp writes it: NAME.LAYER[.UNIT]@AT.
const positionOf = (label) => label.match(/\((\d+)\)$/)[1];

window.interp = {
  clicked(point, request, pick) {
    if (!request.site) return pick.replace(/\d+@/, `${point.x}@`);
    if (request.site === "head") return `head.${point.y}.${point.x}@all`;
    return `${request.site}.${point.y}@${positionOf(point.x)}`;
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
        : { y0: y - 0.5, y1: y + 0.5, line: { color: "#e69f00", width: 3 } };
    const shapes = [{ type: "rect", x0: x - 0.5, x1: x + 0.5, ...look }];
    return { ...figure, layout: { ...figure.layout, shapes } };
  },
};

// These two answer far down the page.
document.addEventListener("click", ({ target }) => {
  if (!["joint", "rest"].includes(target.id)) return;
  const card = document.querySelector(`#${target.id}-card`);
  const observer = new MutationObserver(() => {
    card.scrollIntoView({ behavior: "smooth", block: "nearest" });
    if (card.dataset.state !== "busy") observer.disconnect();
  });
  observer.observe(card, { attributeFilter: ["data-state"] });
  card.scrollIntoView({ behavior: "smooth", block: "nearest" });
});
