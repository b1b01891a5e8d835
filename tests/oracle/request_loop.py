"""The protocol of the oracle servers.

Each request on stdin is a pickled (directory, function name, arguments). Each response on stdout is a pickled result.
"""

import os
import pickle
import sys
from contextlib import chdir, suppress


def serve_requests(functions):
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # output of the libraries must not enter the response stream
    with suppress(EOFError):
        while True:
            directory, name, arguments = pickle.load(sys.stdin.buffer)
            with chdir(directory):
                pickle.dump(functions[name](*arguments), responses)
            responses.flush()
