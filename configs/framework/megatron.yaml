defaults:
  - /megatron_schema@_here_
