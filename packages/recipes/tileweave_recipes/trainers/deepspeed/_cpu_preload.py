"""Imported only by the process that CPU ranks fork from."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import tileweave_recipes.trainers.deepspeed.trainer  # noqa: F401
