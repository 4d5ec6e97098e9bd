"""Libraries that only some work needs."""

from importlib.util import find_spec

from interp.errors import InterpError


def require_package(package: str, what: str) -> None:
    """Refuse to go on if an optional package is not installed. `what` names the work that needs it."""
    if find_spec(package) is None:
        name = package.replace("_", "-")
        raise InterpError(f"{what} needs the package {name}. Install it with: pip install {name}")
