# @package model
# Multi-head latent attention, for a model that lacks it. Its sizes are model.latent_attention.*.
latent_attention: {}
