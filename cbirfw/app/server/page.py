"""The script that Streamlit runs: take the browser's messages, and give it the page."""

from functools import cache
from importlib.resources import files

import streamlit as st

from cbirfw.app import drawing
from cbirfw.app.access import Access, is_key
from cbirfw.app.actions import Envelope
from cbirfw.app.server.gate import KEY_HEADER
from cbirfw.app.server.starting import settings
from cbirfw.app.session import Session

_SCRIPTS = ("patch.js", "mailbox.js", "controls.js", "boxes.js", "keys.js", "main.js")


def show() -> None:
    st.set_page_config("cbirfw", "🔎", layout="wide")
    st.html(f"<style>{_asset('style.css')}</style>")
    with st.sidebar:
        _pane("sidebar")
    mailbox = st.components.v2.component("cbirfw_mailbox", js="".join(map(_asset, _SCRIPTS)))
    posted = mailbox(key="mailbox", on_envelope_change=lambda: None).get("envelope")
    _pane("main", _answer(Envelope.model_validate(posted)) if posted else None)


def _answer(envelope: Envelope) -> drawing.Frame:
    is_owner = is_key(envelope.key) or is_key(st.context.headers.get(KEY_HEADER, ""))
    access = Access(settings(), is_owner)
    if "session" not in st.session_state:
        st.session_state.session = Session(access, st.query_params.get("tab", ""))
    session: Session = st.session_state.session
    session.receive(envelope, access)
    frame = drawing.frame(session, envelope)
    session.keep()  # before the frame, which tells the browser that it may forget these messages
    if st.query_params.get("tab") != session.token:
        st.query_params["tab"] = session.token
    return frame


def _pane(name: str, frame: drawing.Frame | None = None) -> None:
    pane = st.components.v2.component("cbirfw_pane", js=_asset("pane.js"), isolate_styles=False)
    pane(key=name, data={"name": name, "frame": frame})


@cache
def _asset(name: str) -> str:
    return (files("cbirfw.app") / "web" / name).read_text("utf-8")
