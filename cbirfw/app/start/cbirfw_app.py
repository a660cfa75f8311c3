"""What `cbirfw app` runs. It has a folder to itself, because Streamlit puts that on the import path."""

import streamlit as st

from cbirfw.app.server import page, starting

app = st.App(page.show, **starting.options())
