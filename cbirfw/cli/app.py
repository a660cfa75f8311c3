"""Open the app in a browser."""

import ipaddress
import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from cbirfw import InputError
from cbirfw.app import settings


def add_arguments(parser: ArgumentParser) -> None:
    settings.declare(parser)
    add = parser.add_argument
    add("--port", type=int, help="default: the first free port from 8501")
    add(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; visitors see only the given directories",
    )
    add(
        "--allow-host", metavar="NAME", action="append", default=[], help="a host name to accept requests for"
    )
    add("--no-browser", action="store_true", help="do not open a browser")


def run(options: Namespace) -> None:
    allowed_hosts = list(map(settings.host_name, options.allow_host))
    if not all(allowed_hosts):
        raise InputError("--allow-host needs the name that visitors will type, such as photos.example.org")
    is_wildcard = _is_wildcard_address(options.host)
    if is_wildcard and not allowed_hosts:
        raise InputError(f"--host {options.host} needs --allow-host NAME: the name that visitors will type")
    app_settings = settings.Settings.of(
        options, bool(allowed_hosts) or options.host not in settings.LOCAL_HOSTS
    )
    host_names = dict.fromkeys(
        [*settings.LOCAL_HOSTS, *allowed_hosts, *([] if is_wildcard else [options.host])]
    )
    flags = [f"--server.address={options.host}", *(f"--server.allowedHosts={name}" for name in host_names)]
    if is_wildcard:  # Otherwise Streamlit queries an external service for the public IP address.
        flags.append(f"--browser.serverAddress={allowed_hosts[0]}")
    if options.port:
        flags.append(f"--server.port={options.port}")
    if options.no_browser:
        flags.append("--server.headless=true")
    script = str(Path(settings.__file__).with_name("start") / "cbirfw_app.py")
    sys.stdout.flush()
    # -P keeps the working directory off the import path: it may contain untrusted files.
    _exec_command(
        [sys.executable, "-P", "-m", "streamlit", "run", *flags, script, "--", *app_settings.arguments()]
    )


def _exec_command(command: list[str]) -> None:
    """Replace this process with `command`."""
    if sys.platform == "win32":  # `execv` would split arguments at spaces and return to the prompt.
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def _is_wildcard_address(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False
