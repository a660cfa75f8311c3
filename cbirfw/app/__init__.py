"""The app. Importing this package does not import Streamlit; `cbirfw.app.server.page` does.

The browser sends numbered messages (`actions`). A `Session` applies each once, mostly to the `Desk` of the
folder on show, and `drawing` describes the page anew. `server` carries both ways; `web` runs in the browser.
"""
