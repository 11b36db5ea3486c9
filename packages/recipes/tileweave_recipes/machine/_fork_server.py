"""Imported only by the process that CPU ranks fork from.

A scheduler signals every process of a job. If the server died of that, the launcher would take its
ranks for dead and kill them while they save. The server still ends when the launcher does.
"""

import logging
import signal

from tileweave_recipes.machine.signals import STOP_SIGNALS

for _number in STOP_SIGNALS:
    if signal.getsignal(_number) != signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)

# Importing a framework makes torch warn that it finds no GPU, which CPU ranks do not want.
logging.getLogger("torch.utils.cpp_extension").disabled = True
