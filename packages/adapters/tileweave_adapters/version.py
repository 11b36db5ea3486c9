"""Refuses a release of a framework whose private parts an adapter was not written against."""


def check_version(framework: str, installed: str, supported: str, requirement: str) -> None:
    if installed.split(".")[:2] != supported.split("."):
        raise ImportError(
            f"Tileweave supports {framework} {supported}, and {installed} is installed: "
            f"pip install '{requirement}' (with Python 3.12 or newer)"
        )
