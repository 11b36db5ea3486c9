"""The MoE megakernel for several ranks, over symmetric memory. `launch` is the way in."""
