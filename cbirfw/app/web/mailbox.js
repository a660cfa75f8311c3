// Each action is a numbered message. It is sent again until a frame acknowledges it, and it waits in the
// tab's storage meanwhile, so a dropped connection, a restart or a reload loses none and doubles none.

const shared = (window.cbirfw ??= { roots: {} });
const POLL = 700; // milliseconds between frames while a job runs
const RETRY = 2000;
const kept = JSON.parse(sessionStorage.getItem("cbirfw")) ?? { thread: "", messages: [], key: "" };
const mailbox = { turn: Date.now(), handled: 0, controls: new Map(), sources: new Map(), isSilent: false };

function send(control, action, ...values) {
  const number = Math.max(mailbox.handled, kept.messages.at(-1)?.number ?? 0) + 1;
  const from_field = Boolean(control.closest(".field"));
  kept.messages.push({ number, action, values, made_in: shared.frame.names, from_field });
  mailbox.controls.set(number, control);
  control.setAttribute("aria-busy", "true");
  post();
}

function post() {
  store();
  clearTimeout(mailbox.timer);
  mailbox.timer = setTimeout(retry, RETRY);
  mailbox.deliver("envelope", { ...kept, held: [...mailbox.sources.keys()], turn: ++mailbox.turn });
}

function retry() {
  mailbox.isSilent = true;
  post();
}

function store() {
  sessionStorage.setItem("cbirfw", JSON.stringify(kept));
  showWaiting();
}

// Before the frame is drawn.
function acknowledge(frame) {
  const isOurs = frame.thread === kept.thread;
  kept.messages = isOurs ? kept.messages.filter(({ number }) => number > frame.handled) : [];
  kept.thread = frame.thread;
  Object.assign(mailbox, { handled: frame.handled, isSilent: false });
  for (const [number, control] of mailbox.controls) {
    if (isOurs && number > frame.handled) continue;
    mailbox.controls.delete(number);
    if (![...mailbox.controls.values()].includes(control)) answered(control, frame.refusals[number]);
  }
  const sources = new Map([...mailbox.sources, ...Object.entries(frame.sources)]);
  mailbox.sources = new Map([...sources].filter(([name]) => frame.pictures.includes(name)));
  store();
  if (frame.turn !== mailbox.turn) return; // A later envelope is still on its way.
  clearTimeout(mailbox.timer);
  if (mailbox.sources.size < frame.pictures.length) post();
  else if (frame.isBusy) mailbox.timer = setTimeout(post, POLL);
}
