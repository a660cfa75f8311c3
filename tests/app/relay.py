"""python relay.py PORT SERVER_PORT [UID]: passes loopback connections on, as that account if one is given.

Ending it drops the connections and leaves the server running.
"""

import os
import socket
import sys
import threading
from contextlib import suppress


def carry(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    port, server_port, *account = map(int, sys.argv[1:])
    listener = socket.create_server(("127.0.0.1", port))
    if account:
        os.setuid(*account)
    while True:
        near, far = listener.accept()[0], socket.socket()
        far.connect(("127.0.0.1", server_port))
        for ends in ((near, far), (far, near)):
            threading.Thread(target=carry, args=ends).start()
