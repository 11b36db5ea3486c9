"""Why one rank's workers may leave out the tasks on blocks that the routing does not fill.

A plan has room for the most blocks that any routing fills, and those in use come first. Each event
is of one of two kinds. Either one block's tasks signal it and only that block's tasks wait for it,
so nobody waits for an empty block's. Or every block gives it an equal share, and its waiters expect
the shares of the blocks in use. Between ranks nothing is left out, since a peer would not know.
"""

import numpy as np

from tileweave_plan.model import Plan
from tileweave_plan.moe.graph import ON_BLOCKS, SENDS
from tileweave_plan.moe.spec import SplitMoe
from tileweave_plan.table import task_table


def skipping_empty_blocks(plan: Plan[SplitMoe]) -> np.ndarray:
    """A copy of the `task_table` of a plan with `block_rows`, with `block` and `per_block` set."""
    table = task_table(plan).copy()
    on_block = np.array([op.name in SENDS + ON_BLOCKS for op in plan.ops])[table["op"]]
    table["block"] = np.where(on_block, table["row"], -1)
    waits, shared = table["waits"], ~on_block[:, None]
    waits["per_block"] = waits["threshold"] // plan.spec.num_blocks * shared
    waits["threshold"] *= ~shared
    return table
