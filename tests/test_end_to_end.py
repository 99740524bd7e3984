"""The examples, and real launchers."""

import os
import re
import runpy
import sys
import time
from pathlib import Path

import pytest
import yaml

from lightning_ckpt_hooks import best_checkpoint, list_checkpoints
from tests.campaign.project import digest
from tests.curves import curves
from tests.kit import ROOT, contents, count_in, load, names
from tests.processes import forked, run, started
from tests.ranks import HANG_SECONDS, free_port, launch, on_ranks

EXAMPLES = ROOT / "examples"
JOB = ROOT / "tests/job.py"


@pytest.mark.slow
def test_the_demo_is_killed_in_mid_epoch_and_ends_as_a_run_that_was_not():
    output = run(EXAMPLES / "demo.py", timeout=1.5 * HANG_SECONDS)
    resumed = int(re.search(r"Resumed from .*-step=(\d+)\D", output)[1])
    saved = int(re.search(r"Killed with SIGKILL, with step (\d+) saved", output)[1])
    assert 60 <= saved <= resumed < 240
    assert saved % 20, "An epoch has 20 steps."
    killed, straight = map(float, re.findall(r"Test accuracy of the best checkpoint: ([\d.]+)%", output))
    assert killed == straight >= 95
    assert output.endswith("The last and the best weights of the two runs are identical.\n")
    assert names("runs/demo/killed/checkpoints") == names("runs/demo/straight/checkpoints")
    assert "bit for bit" not in output


@pytest.mark.slow
def test_a_ddp_script_exits_with_143_when_its_other_rank_is_signalled():
    with forked(JOB, "SIGTERM") as process:
        process.join(HANG_SECONDS)
        assert (process.exitcode, Path("other-status").read_text()) == (143, "143")
    assert count_in("ckpts/last.ckpt") == 7


def test_two_torchrun_nodes_finish_by_themselves_after_a_rank_is_killed():
    port = free_port()

    def node(number):
        from torch.distributed.run import main

        patience = f"keep_alive_interval=1,keep_alive_max_attempt={HANG_SECONDS}"
        rendezvous = f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={int(number == 0)},{patience}"
        options = "--nnodes=2 --nproc-per-node=1 --max-restarts=3 --rdzv-backend=c10d --local-addr=127.0.0.1"
        main([*options.split(), *rendezvous, "--start-method=fork", "--run-path", str(JOB), "SIGKILL"])

    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    on_ranks(node)
    for rank in 0, 1:
        assert re.fullmatch(r"\S*step=4\S* 12", Path(f"result-{rank}").read_text())
    assert [count_in(best_checkpoint("ckpts")), count_in("ckpts/last.ckpt")] == [8, 12]


@pytest.mark.sharded
def test_the_sharded_example_is_killed_under_torchrun_and_goes_on_with_three_ranks():
    def command(ranks):
        where = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
        return "-m", "torch.distributed.run", *where, f"--nproc-per-node={ranks}", EXAMPLES / "sharded.py"

    with started(*command(2)) as process:
        while process.poll() is None and not any(each.step >= 40 for each in list_checkpoints("runs/sharded")):
            time.sleep(0.05)
    assert not os.path.exists("runs/sharded/encoder-final.pt")
    output = run(*command(3))
    assert re.search(r"Restored all states from .*step=[4-7]0", output)
    assert float(re.search(r"Best val_acc: ([\d.]+)", output)[1]) > 0.9
    assert load("runs/sharded/encoder-final.pt")["0.linear1.weight"].shape == (256, 64)


@pytest.mark.data
def test_a_peft_fine_tune_is_killed_goes_on_and_exports_an_adapter():
    import tokenizers
    import transformers

    letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    vocabulary = {token: number for number, token in enumerate(["<|endoftext|>", *sorted(letters)])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("base")
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary), n_embd=256, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("base")
    output = run(EXAMPLES / "lora.py", "--model", "base")
    assert re.search(r"Killed with SIGKILL. Going on from .*-step=(10|12)\D", output)
    file, model, plain, best, adapter = map(float, re.findall(r"\d+\.\d+", output.partition("A checkpoint has")[2]))
    assert file < model / 20
    assert adapter == pytest.approx(best, abs=1e-3)
    assert adapter < plain - 0.1


def example(name, *arguments, kill_at=None, requeues=None):
    def work(rank):
        sys.path.insert(0, str(EXAMPLES))
        from digits import Classifier

        Classifier.on_train_batch_start = lambda own, *_: own.global_step == kill_at and os.kill(os.getpid(), 9)
        if requeues is not None:
            os.environ.update(SLURM_JOB_ID="7", SLURM_RESTART_COUNT=str(requeues))
        sys.argv = [str(EXAMPLES / name), *map(str, arguments)]
        runpy.run_path(sys.argv[0], run_name="__main__")

    (outcome,) = launch(work, size=1)
    assert outcome.exit_code == (-9 if kill_at else 0), outcome.trace


def results(root):
    """The weights, the folder and the curves."""
    weights = {name: digest(load(root / "checkpoints" / name)["state_dict"]) for name in names(root / "checkpoints")}
    (version,) = (root / "lightning_logs").iterdir()
    return weights, curves(version)


def test_lightning_cli_is_killed_twice_and_ends_as_a_whole_run(capfd):
    example("lightning_cli.py", "fit", "--config", EXAMPLES / "lightning_cli.yaml", "--print_config")
    Path("printed.yaml").write_text(printed := capfd.readouterr().out)
    assert yaml.safe_load(printed)["trainer"]["callbacks"][0]["init_args"]["train_time_interval"] == "30m"
    command = "lightning_cli.py", "fit", "--config", "printed.yaml"
    example(*command, "--trainer.default_root_dir=whole")
    for step in 34, 72, None:
        example(*command, kill_at=step)
    root = Path("runs/lightning_cli")
    before = contents(root / "checkpoints"), (root / "lightning_logs/version_0/config.yaml").read_text()
    example(*command)
    with pytest.raises(AssertionError, match=r"learning_rate from 0\.003 to 0\.1"):
        example(*command, "--model.learning_rate=0.1")
    assert (contents(root / "checkpoints"), (root / "lightning_logs/version_0/config.yaml").read_text()) == before
    assert results(root) == results(Path("whole"))
    assert len(results(root)[1]["train/loss_step"]) == 7


def test_hydra_is_killed_and_requeued_twice_and_ends_as_a_whole_run():
    example("with_hydra.py", "hydra.run.dir=whole")
    for requeues, step in enumerate([34, 72, None]):
        time.sleep(1)  # Each launch is to get a folder of its own from Hydra.
        example("with_hydra.py", kill_at=step, requeues=requeues)
    first, *later = sorted(Path("runs/hydra").glob("*/*"))
    assert results(first) == results(Path("whole"))
    assert [names(each) for each in later] == [["with_hydra.log"]] * 2
