// Dragging a box on a picture. A finger scrolls the page instead, until "Draw a box" is pressed.

const LEAST_SIDE = 8; // pixels

function onPointerDown(down) {
  const holder = down.target.closest("[data-draws]");
  const mayDraw = down.pointerType !== "touch" || holder?.closest("[data-drawing]");
  if (!holder || !mayDraw || down.button !== 0) return;
  const { left, top, width, height } = holder.getBoundingClientRect();
  const clamp = (share) => Math.round(1000 * Math.min(1, Math.max(0, share))) / 1000;
  const pointOf = (event) => [clamp((event.clientX - left) / width), clamp((event.clientY - top) / height)];
  const start = pointOf(down);
  const boxTo = ([x, y]) => [Math.min, Math.max].flatMap((end) => [end(x, start[0]), end(y, start[1])]);

  holder.setPointerCapture(down.pointerId);
  holder.onpointermove = (event) => {
    holder.toggleAttribute("data-dragging", true);
    placeDraft(holder, boxTo(pointOf(event)));
  };
  holder.onpointerup = holder.onpointercancel = (event) => {
    holder.onpointermove = holder.onpointerup = holder.onpointercancel = null;
    holder.removeAttribute("data-dragging");
    const [x0, y0, x1, y1] = boxTo(pointOf(event));
    const isMeant = event.type === "pointerup" && Math.min((x1 - x0) * width, (y1 - y0) * height) >= LEAST_SIDE;
    if (isMeant) send(holder, holder.dataset.draws, [x0, y0, x1, y1]);
  };
}

function placeDraft(holder, [x0, y0, x1, y1]) {
  const [left, top, width, height] = [x0, y0, x1 - x0, y1 - y0].map((share) => `${100 * share}%`);
  Object.assign(holder.querySelector(".draft").style, { left, top, width, height });
}
