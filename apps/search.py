"""Start with: streamlit run apps/search.py [-- FOLDER]"""

import streamlit as st

from cbirfw.app.server import page, starting

app = st.App(page.show, **starting.options())
