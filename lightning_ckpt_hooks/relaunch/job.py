"""Which job of a scheduler this launch belongs to, and whether it is a restart of an earlier launch."""

import os
import socket
import sys
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.relaunch.dates import undated


@dataclass(frozen=True)
class Job:
    """The fields are stored."""

    slurm: str | None = None
    requeues: int = 0
    torchrun: str | None = None
    agents: dict[str, int] = field(default_factory=dict)
    """How often each of torchrun's processes has restarted its ranks. Its run id may be that of all its launches."""
    command: int = 0

    @classmethod
    def of_this_launch(cls, ranks: Ranks) -> "Job":
        """All ranks call this."""
        get = os.environ.get
        slurm, torchrun = get("SLURM_JOB_ID"), get("TORCHELASTIC_RUN_ID")
        if task := get("SLURM_ARRAY_TASK_ID"):
            slurm = f"{slurm} {task}"
        agents = dict(ranks.gather((_agent(), _count("TORCHELASTIC_RESTART_COUNT")))) if torchrun else {}
        return cls(slurm, _count("SLURM_RESTART_COUNT"), torchrun, agents, _digest(undated(" ".join(sys.argv))))

    @classmethod
    def from_stored(cls, stored: dict[str, Any] | None) -> "Job":
        return cls(**{name: value for name, value in (stored or {}).items() if name in cls.__dataclass_fields__})

    def to_stored(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def is_restart(self) -> bool:
        """The scheduler says so."""
        return bool(self.requeues or any(self.agents.values()))

    def restarts(self, earlier: "Job") -> bool:
        is_requeued = self.slurm is not None and self.slurm == earlier.slurm and self.requeues > earlier.requeues
        return is_requeued or self.torchrun_restarts(earlier)

    def torchrun_restarts(self, earlier: "Job") -> bool:
        counts = ((count, earlier.agents[agent]) for agent, count in self.agents.items() if agent in earlier.agents)
        return self.torchrun == earlier.torchrun and any(now > then for now, then in counts)


def _agent() -> str:
    """Each agent makes a folder with a random name, and in it `attempt_<n>/<rank>/error.json`."""
    folder, found, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")
    return f"{_digest(socket.gethostname() + folder):08x}" if found else ""


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else 0


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
