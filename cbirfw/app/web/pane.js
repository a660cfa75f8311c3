// A place on the page. It may be made before or after the mailbox, so they meet at `window.cbirfw`.
export default function ({ data: { name, frame }, parentElement }) {
  const shared = (window.cbirfw ??= { roots: {} });
  let root = parentElement.querySelector(".cbirfw");
  if (!root) {
    root = parentElement.appendChild(document.createElement("div"));
    root.className = `cbirfw ${name}`;
  }
  shared.roots[name] = root;
  if (frame) shared.frame = frame;
  shared.draw?.();
}
