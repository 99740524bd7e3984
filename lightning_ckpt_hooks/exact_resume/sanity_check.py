"""Undo the sanity check of a resumed launch, which the saved run did not have at that point.

Observers for quantization update in any forward pass, and `WeightAveraging` swaps the weights through its average,
which may have fewer bits.
"""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules
from lightning_ckpt_hooks.exact_resume.buffers import can_be_kept, set_buffer
from lightning_ckpt_hooks.staging.stager import Stager
from lightning_ckpt_hooks.torch_state.fingerprint import Fingerprint

_EXTRA_STATE = "_extra_state"


def run_and_undo(trainer: Trainer, check: Callable[[], Any]) -> Any:
    """What the checkpoint has loaded waits on the host meanwhile."""
    loaded = list(_at_risk(trainer))
    before = Fingerprint(value for _, _, value in loaded)
    copies = Stager().take([value for _, _, value in loaded])
    result = check()
    for place, ((module, name, value), copy) in enumerate(zip(loaded, copies, strict=True)):
        now = module.get_extra_state() if name == _EXTRA_STATE else getattr(module, name, None)
        if before.has([place], Fingerprint([now])):
            continue
        if name == _EXTRA_STATE:
            module.set_extra_state(copy)
        elif isinstance(value, nn.Parameter):
            value.data.copy_(copy.data)
        else:
            setattr(module, name, value)  # A traced module refuses `register_buffer`.
            set_buffer(module, name, copy, value.device)
    return result


def _at_risk(trainer: Trainer) -> Iterator[tuple[nn.Module, str, Any]]:
    averages = averaged_modules(trainer)
    for module in (each for root in (trainer.lightning_module, *averages) for each in root.modules()):
        for name, value in (*module._buffers.items(), *(module._parameters.items() if averages else ())):
            if can_be_kept(value) and name not in module._non_persistent_buffers_set:
                yield module, name, value
        kind = type(module)
        if (
            kind.get_extra_state is not nn.Module.get_extra_state
            and kind.set_extra_state is not nn.Module.set_extra_state
        ):
            yield module, _EXTRA_STATE, module.get_extra_state()
