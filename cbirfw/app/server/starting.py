"""What the server does as it starts and stops, and what it adds to Streamlit's own routes."""

import sys
import threading
import webbrowser
from argparse import ArgumentParser
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import streamlit as st
from starlette.middleware import Middleware

from cbirfw import CbirError, load_plugin
from cbirfw.app.access import owners_key
from cbirfw.app.collection import all_jobs
from cbirfw.app.server.gate import Gate
from cbirfw.app.server.routes import ROUTES
from cbirfw.app.settings import LOCAL_HOSTS, Settings, declare
from cbirfw.parallel.runtime import tune_allocator


@cache
def settings() -> Settings:
    declare(parser := ArgumentParser())
    parser.add_argument("--shared", action="store_true")
    options = parser.parse_known_args(sys.argv[1:])[0]
    names = {st.get_option("server.address"), *st.get_option("server.allowedHosts")}
    return Settings.of(options, options.shared or not names.issubset(LOCAL_HOSTS))


def options() -> dict[str, Any]:
    """The arguments of `st.App`. A wrong folder or plug-in ends the program with one line."""
    try:
        for file in settings().plugins:
            load_plugin(file)
    except CbirError as error:
        sys.exit(f"cbirfw: {error}")
    shared_names = st.get_option("server.allowedHosts") if settings().is_shared else None
    return {"lifespan": _lifespan, "routes": ROUTES, "middleware": [Middleware(Gate, shared_names)]}


@asynccontextmanager
async def _lifespan(app: object) -> AsyncIterator[None]:
    tune_allocator()
    print(f"  If the page asks for a key, it is: {owners_key()}\n", flush=True)
    if not st.get_option("server.headless"):
        threading.Thread(target=webbrowser.open, args=[_address()], daemon=True).start()
    yield
    for job in all_jobs():
        job.cancel()


def _address() -> str:
    is_named = st.get_option("browser.serverAddress") != "localhost"
    host = st.get_option("browser.serverAddress" if is_named else "server.address")
    scheme = "https" if st.get_option("server.sslCertFile") else "http"
    port, path = st.get_option("server.port"), st.get_option("server.baseUrlPath").strip("/")
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}/{path}"
