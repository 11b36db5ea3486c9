# `tileweave train`. Every key, its type and its default are in tileweave_recipes/config.py.
defaults:
  - schema
  - _self_
  - framework: megatron
  - model: tiny
  - attention: null
  - router: null
  - layout: auto
  - kernels: auto
  - data: pydoc
  - recipe: null
  - override hydra/job_logging: stdout

hydra:
  job:
    name: train
  # A job writes .hydra/ and train.log itself, once it knows that the folder is its own.
  output_subdir: null
  sweep:
    subdir: ${job_folder:${hydra.job.num}}
  callbacks:
    sweep:
      _target_: tileweave_recipes.sweep.Sweep
  job_logging:
    root:
      level: WARNING
    loggers:
      tileweave_recipes:
        level: INFO
  help:
    app_name: tileweave train
    template: |
      usage: tileweave train [-m] [--config-dir FOLDER] [GROUP=OPTION ...] [KEY=VALUE ...]

      Trains one job. With -m, trains one for each combination of comma-separated values:

        tileweave train data.path=book.txt train.steps=500
        tileweave train -m framework=megatron,deepspeed layout.ep=1,2 kernels=auto,stock
        tileweave train recipe=deepseek-v3 dry_run=true

      == Groups ==

      $APP_CONFIG_GROUPS
      == Keys (??? is fitted to the machine or the tokenizer) ==

      $CONFIG
      --hydra-help lists Hydra's own flags.
