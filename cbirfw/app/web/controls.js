// Buttons and fields. A field shows the server's value, unless the user's is newer or was refused.

const DOUBLE_CLICK = 500; // milliseconds
const isTyped = (control) => control.matches("textarea, input:not([type=checkbox], [type=range], [type=file])");
let lastPress = {};

function onClick(event) {
  const button = event.target.closest("button");
  if (!button) return;
  if (button.matches(".submit")) return submit(button.closest(".field").querySelector("input"));
  // The first click may have brought another control under the pointer.
  if (event.detail < 2 || "repeats" in button.dataset) press(button);
}

function press(button) {
  const now = performance.now();
  const isEcho = "once" in button.dataset && lastPress.text === button.textContent && now - lastPress.at < DOUBLE_CLICK;
  if (isEcho) return;
  lastPress = { text: button.textContent, at: now };
  send(button, button.dataset.action);
}

function onInput({ target }) {
  target.isEdited = true;
}

function onChange({ target }) {
  if (target.type === "file") upload(target);
  else if (!("waits" in target.dataset) && !(isTyped(target) && target.sent === target.value)) submit(target);
}

function submit(control) {
  const { type, value, checked } = control;
  if ("isKey" in control.dataset) kept.key = value;
  control.sent = value;
  showProblem(control, "");
  send(control, control.dataset.action, type === "checkbox" ? checked : type === "range" ? Number(value) : value);
}

async function upload(input) {
  const [file] = input.files;
  if (!file) return;
  const { address, limit } = shared.frame.inbox;
  showProblem(input, file.size > limit ? `This file is larger than ${limit / 1e6} MB.` : "");
  if (file.size <= limit) {
    input.setAttribute("aria-busy", "true");
    const response = await fetch(address, { method: "PUT", body: file }).catch(() => null);
    if (response?.ok) send(input, input.dataset.action, file.name);
    else answered(input, response?.status === 413 ? "This file is too large." : "The file could not be sent. Try again.");
  }
  input.value = "";
}

function answered(control, refusal) {
  control.removeAttribute("aria-busy");
  if (!control.closest(".field")) return;
  showProblem(control, refusal ?? "");
  control.isEdited = isTyped(control) && (Boolean(refusal) || control.value !== control.sent);
}

function showProblem(control, text) {
  const problem = control.closest(".field").querySelector(".problem");
  problem.textContent = text;
  control.setAttribute("aria-invalid", Boolean(text));
  if (!text) return;
  control.closest("details")?.setAttribute("open", "");
  problem.scrollIntoView({ block: "nearest" });
}

function showValue(control, hasChanged) {
  const isOutdated = hasChanged && control !== document.activeElement;
  if (control.hasAttribute("aria-busy") || (control.isEdited && !isOutdated)) return;
  const { value } = control.dataset;
  if (control.type === "checkbox") control.checked = Boolean(value);
  else if (control.value !== value) control.value = value;
  Object.assign(control, { isEdited: false, sent: value });
  if (hasChanged && control.matches("[aria-invalid=true]")) showProblem(control, "");
}
