# @package model
# DeepSeek-V3's router, for a model that lacks it. Its settings are model.sigmoid_router.*.
sigmoid_router: {}
