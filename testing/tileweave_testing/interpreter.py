"""Makes Triton's interpreter fast enough for the tests. What it computes does not change."""

import os
from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter


def speed_up_interpreter():
    if os.environ.get("TRITON_INTERPRET") == "1":
        _patch_language_once_a_launch()
        # It computes an overflow check for every sum and then, outside debug mode, drops it.
        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=False)


def _patch_language_once_a_launch():
    """The interpreter rewires `triton.language` again at each call of a device function."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_if_new(function):
        seen = function.__globals__
        key = (seen.get("tl") is tl, seen.get("core") is tl.core)
        if key not in scopes:
            scopes[key] = patch_language(function)
        return scopes[key]

    def launch_afresh(*arguments, **keywords):
        scopes.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang = patch_if_new
    interpreter.GridExecutor.__call__ = launch_afresh
