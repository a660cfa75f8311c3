"""The corner that is always in view: jobs, methods that wait to be prepared, and notices."""

from cbirfw import InputError
from cbirfw.app import wording
from cbirfw.app.actions import do, explained
from cbirfw.app.desk import Desk
from cbirfw.app.doing import choosing
from cbirfw.app.drawing.elements import Child, Element, button, el, hint, note
from cbirfw.app.jobs import BackgroundJob
from cbirfw.app.session import Notice, Session
from cbirfw.core.parts import hash_repr


def pane(session: Session) -> Element:
    desk = session.desk
    waiting = [_offer(desk, text) for text in desk.unprepared] if desk else []
    jobs = (_job(session, job) for job in session.running)
    return el(".stack", *jobs, *waiting, *map(_notice, session.notices))


def _notice(notice: Notice) -> Element:
    close = button("✕", do(Session.dismiss, hash_repr(notice.text)), "link", name="Dismiss")
    kind = ("error" if notice.is_error else "") + ("" if notice.stays else ".passing")
    return el(
        f".notice.{kind}",
        el("p", notice.text),
        close,
        role="alert",
        key=hash_repr((notice.text, notice.made)),
    )


def _offer(desk: Desk, text: str) -> Child:
    title, leave = desk.title(text), button("Not now", do(choosing.give_up, text))
    if desk.collection.is_preparing(title):
        return None
    if not desk.access.is_welcome:
        return note(f"{title} is not prepared, and only the owner can prepare it.", leave)
    is_for_words = desk.work.idle_words and desk.method(text).supports_text
    why = "Words need a method that can read. " if is_for_words else ""
    try:
        cost = f" That {desk.cost(text)}."
    except InputError as error:  # Its model cannot be found.
        return note(explained(error), leave, kind="error")
    need = f"{why}To search with {title}, {wording.counted(len(desk.index), 'image')} must be analysed."
    return note(need + cost, button("Prepare it now", do(choosing.prepare, text), "primary"), leave)


def _job(session: Session, job: BackgroundJob) -> Element:
    left = "" if job.seconds_left is None else f", {wording.duration(job.seconds_left)} left"
    where = "" if job.folder == session.collection.folder else f" ({job.folder.name})"
    stage = f"{job.stage}: {job.share:.0%}{left}" if job.share else f"{job.stage}…"
    cancel = button("Cancel", do(Session.cancel, job.name), disabled=job.is_cancelled)
    return el(
        ".job",
        el("div", el("b", job.title + where), hint("Stopping…" if job.is_cancelled else stage)),
        el("progress", value=job.share or None, aria_label=job.title),
        cancel.when(session.access.is_welcome),
        key=job.name,
    )
