"""`ckpt-hooks`: work with checkpoints, and control a live run. torch is imported only where weights are loaded."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from lightning_ckpt_hooks.cli.converting import run_average, run_export, run_upgrade
from lightning_ckpt_hooks.cli.listing import run_ls, run_verify
from lightning_ckpt_hooks.cli.running import run_save, run_status, run_stop
from lightning_ckpt_hooks.credentials import without_secrets
from lightning_ckpt_hooks.formats.examine import NeedsUnpickling
from lightning_ckpt_hooks.policy.arguments import DTYPES

_EXIT_CODES = "Exit codes: 0 success, 1 a file is damaged or the work failed, 2 bad arguments or nothing to work on."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "ckpt-hooks", description="Work with Lightning checkpoints, in local folders or at URLs.", epilog=_EXIT_CODES
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, source: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        sub.add_argument("source", metavar=source)
        sub.set_defaults(run=run)
        return sub

    ls = command("ls", run_ls, "DIR", "List the checkpoints, oldest first.")
    ls.add_argument("--json", action="store_true", help="print a JSON list")
    status = command("status", run_status, "DIR", "Show whether a run is live, and what a kill would lose.")
    status.add_argument("--json", action="store_true", help="print a JSON object")
    command("save", run_save, "DIR", "Make the live run save, and print the path once the file is whole.")
    command("stop", run_stop, "DIR", "Make the live run save and exit with status 75.")
    command("verify", run_verify, "DIR|FILE", "Check the checksums, and name each damaged file.")
    export = command("export", run_export, "DIR|FILE", "Write the weights of the best checkpoint, or else the latest.")
    export.add_argument("out", metavar="OUT", help="a .pt or .safetensors file")
    export.add_argument("--submodule", metavar="PATH", help="only this part, such as vision_module.encoder")
    export.add_argument("--entry", metavar="NAME", help="which state dict, if the file has several")
    export.add_argument("--dtype", choices=DTYPES, help="cast the floating tensors, and fail if one overflows")
    export.add_argument("--latest", action="store_true", help="take the latest even if there is a best")
    average = command("average", run_average, "DIR", "Write a checkpoint with the mean weights of the newest run's.")
    average.add_argument("out", metavar="OUT", help="a .ckpt file")
    which = average.add_mutually_exclusive_group()
    which.add_argument("--top", type=int, metavar="K", help="only the K best")
    which.add_argument("--last", type=int, metavar="K", help="only the K newest")
    upgrade = command("upgrade", run_upgrade, "FILE", "Rewrite the callbacks that 0.1 or 0.2 pickled into a file.")
    upgrade.add_argument("out", metavar="OUT", help="a .ckpt file")
    for sub in export, average:
        sub.add_argument("--monitor", metavar="NAME", help="the metric, if files are ranked by several")
    for sub in export, average, upgrade:
        sub.add_argument("--force", action="store_true", help="overwrite OUT")
        sub.add_argument("--unsafe-unpickle", action="store_true", help="load any object, which can run its code")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"ckpt-hooks: {message}", file=sys.stderr)
        try:
            return int(options.run(options))
        except KeyboardInterrupt:
            return 130
        except Exception as error:  # A parser may raise anything at a bad file.
            is_ours = isinstance(error, OSError | ValueError | RuntimeError | ImportError)
            context = "" if is_ours else f"Cannot read {options.source}: {type(error).__name__}: "
            advice = " If you trust the file, pass --unsafe-unpickle." if isinstance(error, NeedsUnpickling) else ""
            print(without_secrets(f"ckpt-hooks: {context}{error}{advice}"), file=sys.stderr)
            return 2 if isinstance(error, ValueError | FileNotFoundError | FileExistsError) else 1
