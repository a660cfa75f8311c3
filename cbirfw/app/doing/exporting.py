"""Files for the user to keep."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from cbirfw import Hit, InputError, Mark
from cbirfw.app.actions import action
from cbirfw.app.desk import Desk
from cbirfw.app.doing.looking import duplicates
from cbirfw.app.transfers import Attachment
from cbirfw.app.wording import counted
from cbirfw.core.output import format_csv
from cbirfw.exports import format_duplicates_csv, format_hits_csv, format_marks_csv, write_originals

Images = Literal["results", "relevant", "matches"]
_DOWNLOADS_KEPT = 5


@action("query")
def export_search(desk: Desk) -> None:
    _offer_text(desk, f"{desk.work.name or 'search'}.json", desk.search().state.to_json(), "utf-8")


@action("query")
def export_table(desk: Desk, which: Images) -> None:
    folder = desk.access.shown(desk.index.folder)
    if which == "relevant":
        missing = desk.search().missing  # Their paths may be other pictures' now.
        marks = _relevant(desk)
        table = format_marks_csv([mark for mark in marks if mark not in missing], folder)
        _tell_of_gone(desk, sum(mark in missing for mark in marks), "")
    else:
        table = format_hits_csv(_hits(desk, which), folder=folder)
    _offer_text(desk, f"{which}.csv", table)


@action("query")
def export_files(desk: Desk, which: Images) -> None:
    images: Sequence[Hit | Mark] = _relevant(desk) if which == "relevant" else _hits(desk, which)
    missing = desk.search().missing
    gone = [image for image in images if image in missing or not (desk.index.folder / image.path).exists()]
    _tell_of_gone(desk, len(gone), " MISSING.txt in the zip has the names.")
    _offer(desk, Attachment(f"{which}.zip", partial(write_originals, desk.index, images)))


@action("query")
def export_labels(desk: Desk) -> None:
    """The matches as one class, in the form that `cbirfw evaluate` reads."""
    name, folder = desk.work.name or desk.state.text or "match", desk.access.shown(desk.index.folder)
    paths = dict.fromkeys(hit.path for hit in _hits(desk, "matches"))
    _offer_text(
        desk, "labels.csv", format_csv([["image", "class"], *([str(folder / path), name] for path in paths)])
    )


@action("folder")
def export_duplicates(desk: Desk) -> None:
    if (groups := duplicates(desk)) is None:
        raise InputError("the folder has changed, so find its duplicates again")
    _offer_text(desk, "duplicates.csv", format_duplicates_csv(groups, desk.access.shown(desk.index.folder)))


def _hits(desk: Desk, which: Images) -> list[Hit]:
    if which == "results":
        return desk.search().get_returned_hits()
    if desk.state.waiting:  # A match that has just been marked as wrong must not be exported.
        desk.change(desk.state.apply_feedback(), screen=desk.work.screen)
    return desk.matches()


def _relevant(desk: Desk) -> list[Mark]:
    marks = [mark for mark in desk.search().state.marks if mark.relevant]
    if any(desk.state.conditions):
        desk.tell("This has every image that you marked as relevant, also those outside the filters.")
    return marks


def _tell_of_gone(desk: Desk, count: int, more: str) -> None:
    if count:
        desk.tell(f"Left out, being no longer in the folder: {counted(count, 'image')}.{more}")


def _offer_text(desk: Desk, name: str, text: str, encoding: str = "utf-8-sig") -> None:
    """By default with the mark by which a spreadsheet knows UTF-8."""
    _offer(desk, Attachment(name, lambda file: file.write(text.encode(encoding))))


def _offer(desk: Desk, download: Attachment) -> None:
    desk.downloads = [*desk.downloads, download][-_DOWNLOADS_KEPT:]
