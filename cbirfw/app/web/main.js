// Drawing each frame. The other scripts are put in front of this one.

const drawn = { frame: null, downloads: new Set() };
const EVENTS = { click: onClick, input: onInput, change: onChange, pointerdown: onPointerDown };

export default function ({ setStateValue }) {
  mailbox.deliver = setStateValue;
  if (shared.draw) return;
  shared.draw = draw;
  for (const [kind, handle] of Object.entries(EVENTS)) {
    document.addEventListener(kind, (event) => event.target.closest?.(".cbirfw") && handle(event));
  }
  window.addEventListener("keydown", onKey, true);
  post();
}

function draw() {
  const { frame, roots } = shared;
  if (!frame || !roots.main) return;
  const [before, isNew] = [drawn.frame, frame !== drawn.frame];
  drawn.frame = frame;
  if (isNew) acknowledge(frame);
  const [grid, dialog] = [".grid", "dialog"].map((selector) => roots.main.querySelector(selector));
  const corner = ["div", { class: "corner", popover: "manual" }, [frame.panes.corner, ["p", { class: "waiting" }, []]]];
  patchChildren(roots.main, [frame.panes.main, corner]);
  if (roots.sidebar) patchChildren(roots.sidebar, [frame.panes.sidebar]);
  showPictures(roots.main);
  showLayers(roots.main, dialog);
  if (before && grid !== roots.main.querySelector(".grid")) arrive(roots.main, before.names.query !== frame.names.query);
  frame.downloads.forEach(download);
  showWaiting();
}

function showPictures(root) {
  for (const image of root.querySelectorAll("img:not([src])")) {
    const source = mailbox.sources.get(image.dataset.picture);
    image.toggleAttribute("data-gone", source === null);
    image.onload = () => {
      image.parentElement?.style.setProperty("--ratio", image.naturalWidth / image.naturalHeight);
      image.closest(".scroller")?.querySelector(".box")?.scrollIntoView({ block: "center", inline: "center" });
    };
    if (source) image.src = source;
  }
}

// The lightbox lies over the page, and the corner over both.
function showLayers(root, oldDialog) {
  const [dialog, corner] = ["dialog", ".corner"].map((selector) => root.querySelector(selector));
  if (dialog && !dialog.open) {
    dialog.onclick = ({ target }) => target === dialog && dialog.querySelector(".close").click();
    dialog.oncancel = (event) => (event.preventDefault(), dialog.querySelector(".close").click());
    dialog.showModal();
    corner.togglePopover(false);
  }
  corner.togglePopover(true);
  if (oldDialog && !dialog) root.querySelector(`.tile[data-image="${oldDialog.dataset.image}"] .frame`)?.focus();
}

// New images come into view, and the keyboard comes to the first unless it is at work elsewhere.
function arrive(root, isNewSearch) {
  const [grid, focused] = [root.querySelector(".grid"), document.activeElement];
  if (!grid) return;
  if (isNewSearch) root.closest(".stMainBlockContainer").scrollIntoView();
  else if (grid.getBoundingClientRect().top < 0) grid.closest(".stack").scrollIntoView();
  if (!focused.closest(".field, .sidebar, dialog, .tools [data-repeats]")) {
    grid.querySelector(".frame")?.focus({ preventScroll: true });
  }
}

function download(address) {
  if (drawn.downloads.has(address)) return;
  drawn.downloads.add(address);
  Object.assign(document.createElement("a"), { href: address, download: "" }).click();
}

function showWaiting() {
  const [root, count] = [shared.roots.main, kept.messages.length];
  const waiting = root?.querySelector(".waiting");
  if (!waiting) return;
  root.dataset.waiting = count;
  const text = `Waiting for the server. ${count === 1 ? "1 action is" : `${count} actions are`} kept until it answers.`;
  waiting.textContent = count && mailbox.isSilent ? text : "";
}
