"""The loss of a trained model on its held-out data, or on all of some other data."""

import logging
from contextlib import closing

import torch
import torch.distributed as dist

from tileweave_recipes.config import Config
from tileweave_recipes.data.batches import Batches, Sequences
from tileweave_recipes.data.corpus import is_tokenized
from tileweave_recipes.trained.run import Run
from tileweave_recipes.training import losses, ranks

_logger = logging.getLogger(__name__)


def evaluate(run: Run) -> str:
    config, train = run.config, run.config.train
    data, is_named = Sequences(config), "data.path" in run.changed
    is_own = data.corpus.matches(run.state.corpus)
    if is_named and not (is_own and config.data.validation_fraction):
        if not is_tokenized(config.data):
            run.require_tokenizer()
        train.global_batch_size = train.micro_batch_size * config.layout.num_data_ranks
        data, part = Sequences(config), "all"
    else:
        if is_named and "data.weights" not in run.changed:
            config.data.weights = run.own_data.weights
        data, part = Batches(config), "held-out part"
        if not data.num_held_out:
            raise ValueError("this run held out no data; name some with data.path")
        if not is_own:
            _logger.warning("the corpus is not the one that this checkpoint was trained on")
    run.verify()
    loss = ranks.run(config, _on_rank, run, data)
    if not loss.num_labels:
        raise ValueError(f"{data.corpus.name} ({part}) has no token to predict")
    rows = {
        "checkpoint": run.checkpoint,
        "data": f"{data.corpus.name}, {part}: {loss.num_labels:,.0f} tokens",
        "loss": f"{loss.mean:.6f} nats a token",
        "perplexity": f"{torch.tensor(loss.mean, dtype=torch.float64).exp():.4f}",
    }
    return "\n".join(f"{name:<12}{value}" for name, value in rows.items())


def _on_rank(device: torch.device, config: Config, run: Run, data: Sequences) -> losses.Loss:
    with closing(run.load(device)) as model:
        return losses.validate(config, model, data, device, shows=dist.get_rank() == 0)
