"""Whether the GPUs of a host's ranks can signal each other."""

import ctypes

import torch

from tileweave.transports.session import Session

_NATIVE_ATOMICS = 3  # CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED


def why_not(session: Session, device: torch.device, timeout: float, may_share: bool) -> str | None:
    """A collective. Why kernels on the ranks' GPUs cannot safely signal each other, if so."""
    cards = session.all_gather(_card(device), "set-up", timeout)
    if len(set(cards)) < len(cards) and not may_share:
        return "ranks share a GPU, so their kernels would take turns to wait"
    return session.attempt(lambda: _check_peers(cards, cards[session.rank]), timeout)[1]


def _card(device: torch.device | int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _check_peers(cards: list[str], own: str) -> None:
    visible = {_card(index): index for index in range(torch.cuda.device_count())}
    for rank, card in enumerate(cards):
        if card not in visible:
            raise RuntimeError(
                f"the GPU of rank {rank} is not visible. Show every rank all of its host's GPUs in "
                "CUDA_VISIBLE_DEVICES (Slurm: --gpus-per-node, without --gpus-per-task or "
                "--gpu-bind; Ray: RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES=1), and pick its own "
                "with torch.cuda.set_device"
            )
        if card != own and not _has_native_atomics(visible[own], visible[card]):
            raise RuntimeError(
                f"the link to the GPU of rank {rank} has no native atomics, as over PCIe, so "
                "signals could be lost"
            )


def _has_native_atomics(source: int, target: int) -> bool:
    """torch asks the driver only about peer access, which PCIe has too."""
    driver, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    failed = driver.cuDeviceGetP2PAttribute(ctypes.byref(answer), _NATIVE_ATOMICS, source, target)
    return not failed and answer.value == 1
