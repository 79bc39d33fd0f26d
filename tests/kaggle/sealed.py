"""Imported first, this cuts a Python process off from the network and records each attempt in $SEALED_LOG."""

import os
import socket
import sys

_HERE = (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::", socket.gethostname())


def _refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if (host.decode() if isinstance(host, bytes) else host) not in _HERE:
        with open(os.environ["SEALED_LOG"], "a") as log:  # noqa: PTH123
            print(event, host, sys.argv, file=log)
        raise OSError(f"The network is off, so {host} cannot be reached.")


for _name in [name for name in os.environ if name.lower().endswith("_proxy")]:  # a local proxy would be a way out
    del os.environ[_name]
sys.addaudithook(_refuse)
