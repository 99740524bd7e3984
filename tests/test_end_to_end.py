"""The examples and real launchers, each in new interpreters."""

import os
import re
import runpy
import sys
import time

import pytest
import yaml

from lightning_ckpt_hooks import best_checkpoint, list_checkpoints
from tests.kit import ROOT, contents, count_in, load, names
from tests.processes import run, started
from tests.ranks import free_port, on_ranks

EXAMPLES = ROOT / "examples"


@pytest.fixture
def job(own_directory):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return ROOT / "tests/job.py"


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_demo_is_killed_in_mid_epoch_and_ends_as_a_run_that_was_not():
    output = run(EXAMPLES / "demo.py", timeout=380)
    resumed = int(re.search(r"Resumed from .*-step=(\d+)\D", output)[1])
    assert 60 <= resumed < 240
    assert resumed % 20, "An epoch has 20 steps."
    killed, straight = map(float, re.findall(r"Test accuracy of the best checkpoint: ([\d.]+)%", output))
    assert killed == straight >= 95
    assert output.endswith("The last and the best weights of the two runs are identical.\n")
    assert names("runs/demo/killed/checkpoints") == names("runs/demo/straight/checkpoints")
    assert "bit for bit" not in output


@pytest.mark.slow
def test_a_ddp_script_exits_with_143_when_its_other_rank_is_signalled(job):
    run(job, "SIGTERM", exit_code=143, timeout=120)
    assert count_in("ckpts/last.ckpt") == 7


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_two_torchrun_nodes_finish_by_themselves_after_a_rank_is_killed(job):
    port = free_port()

    def node(host):
        rendezvous = f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={host},keep_alive_interval=1"
        options = (
            "--nnodes=2",
            "--nproc-per-node=1",
            "--max-restarts=3",
            "--rdzv-backend=c10d",
            "--local-addr=127.0.0.1",
        )
        return started("-m", "torch.distributed.run", *options, *rendezvous, job, "SIGKILL")

    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with node(1) as first, node(0) as second:
        output = "".join(each.communicate(timeout=240)[0] for each in (first, second))
    assert (first.returncode, second.returncode) == (0, 0), output
    assert sorted(re.findall(r"rank (\d) resumed from \S*step=4\S* and ended at 12", output)) == ["0", "1"]
    assert [count_in(best_checkpoint("ckpts")), count_in("ckpts/last.ckpt")] == [8, 12]


@pytest.mark.sharded
@pytest.mark.timeout(500)
def test_the_sharded_example_is_killed_under_torchrun_and_goes_on_with_three_ranks():
    def command(ranks):
        where = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
        return "-m", "torch.distributed.run", *where, f"--nproc-per-node={ranks}", EXAMPLES / "sharded.py"

    with started(*command(2)) as process:
        while process.poll() is None and not any(each.step >= 40 for each in list_checkpoints("runs/sharded")):
            time.sleep(0.05)
    assert not os.path.exists("runs/sharded/encoder-final.pt")
    output = run(*command(3), timeout=400)
    assert re.search(r"Restored all states from .*step=[4-7]0", output)
    assert float(re.search(r"Best val_acc: ([\d.]+)", output)[1]) > 0.9
    assert load("runs/sharded/encoder-final.pt")["0.linear1.weight"].shape == (256, 64)


@pytest.mark.data
@pytest.mark.timeout(400)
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
    output = run(EXAMPLES / "lora.py", "--model", "base", timeout=380)
    assert re.search(r"Killed with SIGKILL. Going on from .*-step=(10|12)\D", output)
    file, model, plain, best, adapter = map(float, re.findall(r"\d+\.\d+", output.partition("A checkpoint has")[2]))
    assert file < model / 20
    assert adapter == pytest.approx(best, abs=1e-3)
    assert adapter < plain - 0.1


def example(name, *arguments):
    def work(rank):
        sys.path.insert(0, str(EXAMPLES))
        sys.argv = [str(EXAMPLES / name), *map(str, arguments)]
        runpy.run_path(sys.argv[0], run_name="__main__")

    on_ranks(work, size=1, timeout=90)


def test_lightning_cli(capfd):
    example("lightning_cli.py", "--config", EXAMPLES / "lightning_cli.yaml", "--print_config")
    printed = capfd.readouterr().out
    assert yaml.safe_load(printed)["trainer"]["callbacks"][0]["init_args"]["train_time_interval"] == "30m"
    with open("printed.yaml", "w") as stream:
        stream.write(printed)
    example("lightning_cli.py", "--config", "printed.yaml")
    before = contents("runs/lightning_cli/checkpoints")
    example("lightning_cli.py", "--config", "printed.yaml")
    assert contents("runs/lightning_cli/checkpoints") == before
    assert list_checkpoints("runs/lightning_cli/checkpoints")[-1].step == 78


def test_hydra():
    example("with_hydra.py")
    example("with_hydra.py", "trainer.max_epochs=3")
    assert [each.step for each in list_checkpoints("runs/hydra/checkpoints") if each.score is None] == [78, 117]
