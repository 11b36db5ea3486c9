"""The MoE's tasks in C++."""
