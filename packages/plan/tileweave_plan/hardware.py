"""The rates from which the simulator predicts time."""

import json
import math
import tomllib
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path

VERSION = 3
"""Of the files, which may leave it out. 2 adds the hosts' keys, and 3 the optional ones."""

_HOST_KEYS = {"ranks_per_host", "network_bytes_per_second", "network_latency_seconds"}
_OPTIONAL_KEYS = {"memory_bytes", "device"}
_DEVICES = ("cuda", "npu", "cpu")


@dataclass(frozen=True)
class Hardware:
    """One rank's device. Rates are peaks, and the matrix rate is for 2-byte values."""

    name: str
    num_cores: int
    """Workers of a queue that does not fix their number."""
    cube_operations_per_second: float
    """Of one core; a multiply-add is two."""
    vector_operations_per_second: float
    """Of one core."""
    fp32_slowdown: float
    """How many times longer a matmul takes on 4-byte values."""
    memory_bytes_per_second: float
    cache_bytes: float
    link_bytes_per_second: float
    """Into the rank, and as much again out of it, over all peers."""
    link_latency_seconds: float
    task_seconds: float
    """What even an empty task costs its worker."""
    launch_seconds: float
    ranks_per_host: int = 0
    """Consecutive ranks that reach each other over the link. Zero stands for all of them."""
    network_bytes_per_second: float = 0
    """One rank's share of the link between hosts, each way."""
    network_latency_seconds: float = 0
    memory_bytes: float = 0
    """Zero if it is not known."""
    device: str = "cuda"
    """Its type, as torch names it."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"name={self.name!r} must be a string")
        if self.device not in _DEVICES:
            raise ValueError(f"device={self.device!r} must be one of {', '.join(_DEVICES)}")
        for field in (field for field in fields(self) if field.type is not str):
            value = getattr(self, field.name)
            if type(value) not in (int, field.type):
                wanted = "an integer" if field.type is int else "a number"
                raise TypeError(f"{field.name}={value!r} must be {wanted}")
            may_be_zero = field.name.endswith("_seconds") or field.name.endswith("_bytes")
            may_be_zero |= field.name in _HOST_KEYS and not self.ranks_per_host
            if not 0 <= value < math.inf or not (value or may_be_zero):
                least = "zero or more" if may_be_zero else "positive"
                raise ValueError(f"{field.name}={value!r} must be finite and {least}")
            if value and not 1e-100 < value < 1e100:
                raise ValueError(f"{field.name}={value!r} would overflow a time; check its units")

    def host_of(self, rank: int, num_ranks: int) -> range:
        """The ranks of a group that share `rank`'s host."""
        size = self.ranks_per_host or num_ranks
        return range(num_ranks)[rank - rank % size :][:size]


def load_hardware(path: str | PathLike[str]) -> Hardware:
    """Reads a TOML file with the fields of `Hardware`. Those of hosts come all or not at all."""
    names = {field.name for field in fields(Hardware)}
    try:
        encoding = json.detect_encoding(Path(path).read_bytes())
        values = tomllib.loads(Path(path).read_text(encoding))
        if (version := values.pop("version", 1)) not in range(1, VERSION + 1):
            raise ValueError(f"its version is {version!r}, and this release reads up to {VERSION}")
        names -= _HOST_KEYS if _HOST_KEYS.isdisjoint(values) else set()
        names -= _OPTIONAL_KEYS - values.keys()
        if values.keys() != names:
            missing, unknown = sorted(names - values.keys()), sorted(values.keys() - names)
            raise ValueError(f"missing keys {missing}, unknown keys {unknown}")
        return Hardware(**values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the hardware file {path} cannot be used: {error}") from None
