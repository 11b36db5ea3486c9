"""The loss of a trained model on its held-out data, or on all of some other data."""

import logging
from contextlib import closing

import torch
import torch.distributed as dist
from tabulate import tabulate

from tileweave_recipes.config import Config
from tileweave_recipes.data.batches import Batches, WholeCorpus
from tileweave_recipes.data.corpus import Source, is_tokenized, open_corpus, source_name
from tileweave_recipes.trained.run import Run
from tileweave_recipes.training import data_state, losses, ranks

_logger = logging.getLogger(__name__)


def evaluate(run: Run) -> str:
    config, train, is_named = run.config, run.config.train, "data.path" in run.changed
    if config.data.accept_changes:
        raise ValueError("data.accept_changes is for training; name changed data with data.path")
    sources = open_corpus(config.data)
    held_out = None
    if config.data.validation_fraction and (not is_named or _is_own(run, sources)):
        if "data.weights" not in run.changed and len(sources) == len(run.own_data.paths):
            config.data.weights = run.own_data.weights
        held_out = Batches(config, sources)
        place = data_state.find_position(held_out, config, run.state)
        held_out.seek(place.position, place.marks, place.cursors)
        for remark in place.remarks:
            _logger.warning("%s", remark.partition(";")[0])
    if not is_named and not (held_out and held_out.num_held_out):
        raise ValueError("this run held out no data; name some with data.path")
    if not held_out:
        if not is_tokenized(config.data):
            run.require_tokenizer()
        train.global_batch_size = train.micro_batch_size * config.layout.num_data_ranks
    data, part = held_out or WholeCorpus(config, sources), "held-out part" if held_out else "all"
    for remark in data.remarks():
        _logger.warning("%s", remark)
    run.verify()
    loss = ranks.run(config, _on_rank, run, data)
    if not loss.num_labels:
        raise ValueError(f"{data.name} ({part}) has no token to predict")
    rows = {
        "checkpoint": run.checkpoint,
        "data": f"{data.name}, {part}: {loss.num_labels:,.0f} tokens",
        "loss": f"{loss.mean:.6f} nats a token",
        "perplexity": f"{torch.tensor(loss.mean, dtype=torch.float64).exp():.4f}",
    }
    return tabulate(rows.items(), tablefmt="plain", disable_numparse=True)


def _is_own(run: Run, sources: list[Source]) -> bool:
    if not run.state.sources:
        names = [*map(source_name, run.own_data.paths)]
        is_same = data_state.fingerprint(sources, run.config.data).startswith(run.state.corpus)
        return is_same or [source.name for source in sources] == names
    return {source.digest for source in sources} <= {one["files"] for one in run.state.sources}


def _on_rank(device: torch.device, config: Config, run: Run, data: WholeCorpus) -> losses.Loss:
    with closing(run.load(device)) as model:
        return losses.validate(config, model, data, device, shows=dist.get_rank() == 0)
