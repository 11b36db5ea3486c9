"""What is installed, found without importing it."""

from importlib.metadata import PackageNotFoundError, version


def installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def missing_extra(distribution: str, extra: str) -> str | None:
    """What to tell a user who lacks `distribution`, or None if it is installed."""
    if installed_version(distribution):
        return None
    return (
        f"{distribution} is not installed; install Tileweave's `{extra}` extra: "
        f'pip install ".[{extra}]" in its checkout'
    )
