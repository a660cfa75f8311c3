"""The page, described anew after every message. web/patch.js changes the browser's copy to match."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cbirfw.app.actions import Envelope
from cbirfw.app.drawing import corner, main, sidebar
from cbirfw.app.drawing.elements import guarded
from cbirfw.app.session import Session
from cbirfw.app.transfers import ROUTE

Frame = dict[str, Any]
"""The whole page at one moment, with the number of the last message that it reflects."""


def frame(session: Session, envelope: Envelope) -> Frame:
    panes = {"main": guarded(main.pane, session), "sidebar": guarded(sidebar.pane, session)}
    panes["corner"] = guarded(corner.pane, session)
    pictures = {
        one.picture.name: one.picture for pane in panes.values() for one in pane.walk() if one.picture
    }
    lacking = pictures.keys() - envelope.held
    sources = {name: source for name, source in session.last_sent.items() if name in lacking}
    with ThreadPoolExecutor(4) as pool:  # A slow drive answers several reads as fast as one.
        sources.update(pool.map(lambda name: (name, pictures[name].source()), lacking - sources.keys()))
    session.last_sent = sources
    censored, downloads = session.access.censored, session.desk.downloads if session.desk else []
    return {
        "thread": session.tab.thread,
        "handled": session.tab.handled,
        "turn": envelope.turn,
        "names": session.names,
        "panes": {name: pane.data(censored) for name, pane in panes.items()},
        "refusals": {number: censored(text) for number, text in session.refusals.items()},
        "pictures": list(pictures),
        "sources": sources,
        "isBusy": bool(session.running),
        "inbox": {"address": f"{ROUTE}/{session.inbox.token}", "limit": session.inbox.limit},
        "downloads": [f"{ROUTE}/{download.token}" for download in downloads],
    }
