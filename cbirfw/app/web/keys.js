// The keyboard. A control lists its key in data-keys; the arrows move among the pictures.

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

function onKey(event) {
  const { target, key } = event;
  const { main } = shared.roots;
  if (!main || (target !== document.body && !target.closest(".cbirfw, .stMain"))) return;
  event.stopPropagation(); // Streamlit has keys of its own.
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (isTyped(target) && key === "Enter") submit(target);
  else if (isTyped(target) || target.matches("select, [type=range]") || !actOn(event, main)) return;
  event.preventDefault();
}

// Whether the key meant something.
function actOn({ target, key, repeat }, main) {
  const [dialog, tile] = [main.querySelector("dialog"), target.closest(".tile")];
  if (!dialog && key in ARROWS) return move(tile, main, ARROWS[key]);
  const selector = `[data-keys="${CSS.escape(key.length > 1 ? key : key.toLowerCase())}"]`;
  const ofPage = [...main.querySelectorAll(selector)].find((control) => !control.closest(".tile"));
  const control = dialog ? dialog.querySelector(selector) : (tile?.querySelector(selector) ?? ofPage);
  if (!control || control.disabled) return false;
  if (isTyped(control)) control.focus();
  else if (!repeat || "repeats" in control.dataset) press(control);
  if (!repeat && control.matches(".tile :is(.yes, .no, .star)")) move(tile, main, ARROWS.ArrowRight);
  return true;
}

function move(tile, main, [across, down]) {
  const tiles = [...(tile?.closest(".grid") ?? main).querySelectorAll(".tile")];
  const place = tiles.indexOf(tile);
  const ahead = across + down > 0 ? tiles.slice(place + 1) : tiles.slice(0, Math.max(place, 0)).reverse();
  const next = ahead.find((other) => !tile || across || other.offsetLeft === tile.offsetLeft);
  next?.querySelector(".frame").focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest" });
  return Boolean(next);
}
