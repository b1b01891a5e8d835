"""Validation of the network addresses of `intake`, and of the optional packages that they need."""

import re
from importlib.util import find_spec

from vecheck.schemas import VecheckError

_INSTALL_HINT = """Install the extra vecheck[cluster], with `pip install ".[cluster]"` in vecheck's source directory."""
# A password before the host, or a query, which is where signed URLs have their token.
_CREDENTIALS_PATTERN = re.compile(r"^(?:[^:/]*://)?+[^/]*:.*@|\?", re.DOTALL)


def require_package(package_name: str, purpose: str) -> None:
    """Raise VecheckError, which says that `purpose` needs it, unless `package_name` is installed."""
    if find_spec(package_name) is None:
        raise VecheckError(f"{purpose} needs the package {package_name}. {_INSTALL_HINT}")


def reject_credentials(address: str, description: str) -> None:
    """Raise VecheckError, without quoting `address`, if it may contain a secret. Other messages can then quote it."""
    if _CREDENTIALS_PATTERN.search(address):
        raise VecheckError(
            f"{description} contains a password or a query. Remove it, and set credentials in the environment."
        )
