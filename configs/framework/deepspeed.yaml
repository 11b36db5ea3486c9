defaults:
  - /deepspeed_schema@_here_
