# @package model
# Lets model.deepseek_v4.* be set beside model.pretrained. model=deepseek-v4-flash is a whole model.
deepseek_v4: {}
