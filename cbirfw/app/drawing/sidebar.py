"""The sidebar: the collection, the method, and keeping the work."""

from pathlib import Path

from cbirfw.app import methods
from cbirfw.app.actions import do
from cbirfw.app.collection import SKIPS_SHOWN
from cbirfw.app.desk import Desk
from cbirfw.app.doing import choosing, exporting, looking, saving
from cbirfw.app.drawing import research
from cbirfw.app.drawing.elements import (
    Child,
    Element,
    button,
    el,
    file_button,
    guarded,
    hint,
    menu,
    section,
    text_field,
    toggle,
)
from cbirfw.app.session import Session
from cbirfw.app.wording import counted
from cbirfw.core.parts import hash_repr
from cbirfw.demo import get_demo_path


def pane(session: Session) -> Element:
    desk, is_owner = session.desk, session.access.is_owner
    folders = {hash_repr(folder): _folder_title(session, folder) for folder in session.folders}
    path = text_field("Open a folder", "", do(Session.open_path), submit="Open", placeholder="Paste its path")
    return el(
        ".stack",
        el("h3", "cbirfw"),
        menu("Collection", folders, session.names["folder"], do(Session.choose_folder)),
        path.when(is_owner),
        _summary(desk) if desk else None,
        _skipped(session),
        *([guarded(draw, desk) for draw in (_methods, _keeping, _research)] if desk else []),
        section("For the owner", key_field()).when(session.access.is_welcome and not is_owner),
    )


def key_field() -> Element:
    return text_field("Key", "", do(Session.unlock), submit="Unlock", type="password", data_is_key=True)


def _folder_title(session: Session, folder: Path) -> str:
    if folder == get_demo_path():
        return "Demo (synthetic)"
    is_ambiguous = sum(other.name == folder.name for other in session.folders) > 1
    return str(session.access.shown(folder)) if is_ambiguous else folder.name or str(folder)


def _summary(desk: Desk) -> Element:
    return el(
        ".row.tight",
        hint(counted(len(desk.index), "image")),
        button("Look for changes", do(Session.update), "link").when(desk.access.is_owner),
        button("Duplicates", do(looking.show, "duplicates"), "link"),
    )


def _skipped(session: Session) -> Child:
    count, reasons = (0, []) if session.problem else session.collection.skipped()
    more = hint("“cbirfw info FOLDER --skipped” lists them all.").when(count > SKIPS_SHOWN)
    listed = el(".skips", *map(hint, reasons))
    return section(f"Skipped files: {count:,}", listed, more, key="skips").when(count)


def _methods(desk: Desk) -> Element:
    others = [*(name for name in methods.OFFERS if name not in methods.MAIN_OFFERS), *desk.work.own_methods]
    more = "More" if str(desk.method()) in methods.MAIN_OFFERS else f"More: {desk.title()}"
    return el(
        ".methods",
        el("span.label", "Method"),
        *(_choice(desk, name) for name in methods.MAIN_OFFERS),
        section(more, *(_choice(desk, text) for text in others), key="more"),
    )


def _choice(desk: Desk, text: str) -> Element:
    method = desk.method(text)
    offer, is_next = methods.OFFERS.get(str(method)), desk.work.wanted and method == desk.chosen
    return el(
        "button.choice",
        el("b", desk.title(text)),
        el("span.badge", "next, once prepared" if is_next else "to prepare").when(not desk.is_ready(text)),
        el("span.does", offer.does) if offer else None,
        key=text,
        aria_label=desk.title(text),
        aria_pressed=str(method == desk.method()).lower(),
        data_action=do(choosing.use, text),
    )


def _keeping(desk: Desk) -> Element:
    can_export = desk.state.has_query and desk.is_ready()
    has_finds = can_export and any(mark.relevant for mark in desk.state.marks)
    files = section(
        "Export and reopen",
        button("This search as a file", do(exporting.export_search), disabled=not can_export),
        button("Results as CSV", do(exporting.export_table, "results"), disabled=not can_export),
        button("Results as zip", do(exporting.export_files, "results"), disabled=not can_export),
        button("Relevant as CSV", do(exporting.export_table, "relevant"), disabled=not has_finds),
        button("Relevant as zip", do(exporting.export_files, "relevant"), disabled=not has_finds),
        file_button("Reopen a search from a file", do(saving.reopen), ".json"),
    )
    return el(".stack", _named(desk, can_export) if desk.access.is_owner else None, files, key="keeping")


def _named(desk: Desk, can_save: bool) -> Element:
    def line(name: str) -> Element:
        delete = section("✕", button(f"Delete “{name}”", do(saving.delete, name)))  # It takes two clicks.
        return el(".saved", button(name, do(saving.recall, name), "link"), delete, key=name)

    names = saving.names(desk)
    return section(
        f"Named searches: {len(names)}" if names else "Named searches",
        text_field("Name this search", desk.work.name, do(saving.save), submit="Save").when(can_save),
        hint("Start a search, and you can name it here.").when(not can_save),
        *map(line, names),
        key="named",
    )


def _research(desk: Desk) -> Element:
    is_open = desk.work.researching
    switch = toggle("Researcher's panel", is_open, do(looking.switch, "researching"))
    return el(".stack", switch, *(research.panel(desk) if is_open else ()), key="research")
