# Each target sets up what it needs, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
LIGHTNING_VERSIONS ?= 2.5 2.6
PYTEST_ARGS ?=
# One more than the cores of a small machine, since tests also wait.
WORKERS ?= 3
QUICK := not install and not data and not trial and not sharded
BIN := .venv/bin

.PHONY: demo test test-versions test-data test-sharded test-floors test-newest test-simulated-gpu test-trials test-install campaign lint docs picture format bench kill-trial gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Modules are compiled as they are imported, which is quicker than compiling all, provided that the result is kept.
unexport PYTHONDONTWRITEBYTECODE

# uv takes a tenth of pip's time, but reads none of its settings. So pip chooses torch, and takes over where uv fails.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --no-deps '$(TORCH)' uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python '$(TORCH)' --editable '.[$*]' || \
		$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable '.[$*]'
	touch $@

.venv/lightning-%/has-it: | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) 'lightning==$*.*' 'pytorch-lightning==$*.*'
	touch $@

.PRECIOUS: .venv/has-% .venv/lightning-%/has-it

demo: .venv/has-examples
	$(BIN)/python examples/demo.py

test: .venv/has-dev
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m '$(QUICK)' $(PYTEST_ARGS)

test-versions: $(LIGHTNING_VERSIONS:%=test-lightning-%)

test-lightning-%: .venv/has-dev .venv/lightning-%/has-it
	PYTHONPATH=$(CURDIR)/.venv/lightning-$* $(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m '$(QUICK)' $(PYTEST_ARGS)

# litdata asks for torchvision, which would bring another torch, and does without it. So these come without their
# dependencies, of which .venv has the rest.
DATA := litdata obstore tifffile webdataset braceexpand datasets dill multiprocess pandas pyarrow xxhash \
	huggingface-hub httpx2 httpcore2 truststore anyio h11 peft accelerate 'transformers==5.27.*' 'tokenizers==0.23.*' regex typer shellingham \
	annotated-doc finetuning-scheduler timm schedulefree

.venv/data/has-it: Makefile | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) $(DATA)
	touch $@

test-data: .venv/has-dev .venv/data/has-it
	PYTHONPATH=$(CURDIR)/.venv/data $(BIN)/pytest -q -n 2 -m data

.venv/deepspeed/has-it: | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) deepspeed einops hjson msgpack ninja py-cpuinfo
	touch $@

test-sharded: .venv/has-dev .venv/deepspeed/has-it
	PYTHONPATH=$(CURDIR)/.venv/deepspeed $(BIN)/pytest -q -n 2 -m sharded $(PYTEST_ARGS)

# The long tests, every resume point, and many more projects and histories of a folder than the suite draws.
test-trials: .venv/has-dev
	$(BIN)/pytest -q -m trial
	EVERY_CASE=1 $(BIN)/pytest -q -n 2 -m '$(QUICK)' tests/exact_resume tests/directory/test_state_machine.py \
		tests/mirror/test_histories.py
	EVERY_CASE=1 PROJECTS=100 $(BIN)/pytest -q -n 2 tests/test_ordinary_projects.py

# The oldest versions that can be installed with us, in an environment of their own. That torch is some GB.
FLOORS := torch==2.6.0 torchmetrics==0.7.0 lightning==2.5.0.post0 pytorch-lightning==2.5.0.post0 \
	lightning-utilities==0.10.0 fsspec==2022.5.0 filelock==3.30.0 tqdm==4.57.0 'numpy<2' 'setuptools<80'

.venv-floors/has-it: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(FLOORS) --editable '.[tensorboard]' \
		hypothesis omegaconf psutil pytest pytest-timeout pytest-xdist requests torchdata 'rich<14'
	touch $@

FLOOR_TESTS := bridge callbacks cli distributed exact_resume exact_validation formats frozen loading metrics mirror \
	preemption run saving torch_state directory/test_folder.py test_drop_in.py test_ordinary_projects.py

# Left out: what needs a newer torchmetrics or s3fs, FSDP2 on the CPU and `Store.clone`, which that torch lacks, and
# Lightning's later `save_on_exception` and fix to pruning. That torch also pickles a method into SWA's files, and
# holds on to a pickled tensor, whose copy is then not deferred.
NOT_ON_FLOORS := spike_detection Tracks fsdp2 sharded_folders_resume a_sharded_model_is_saved a_sharded_optimizers \
	all_ranks_name_the_file saved_on_an_exception masks_that_were_validated StochasticWeightAveraging

test-floors: .venv-floors/has-it
	PROJECTS=2 .venv-floors/bin/pytest -q -n 2 -m 'not slow and not sharded and not data' \
		-k 'not mlflow $(NOT_ON_FLOORS:%=and not %)' $(addprefix tests/,$(FLOOR_TESTS)) \
		--ignore tests/exact_resume/test_exact_resume.py --ignore tests/exact_validation/test_exact_validation.py \
		--ignore tests/loading/test_delivery.py \
		--deselect 'tests/saving/test_overlap.py::test_edits_in_hooks_between_a_save_and_the_next_step[a copy' $(PYTEST_ARGS)

# The newest torch and Lightning, in an environment of their own. On Linux that torch is some GB.
test-newest: .venv/has-dev
	test -d .venv-newest || $(PYTHON) -m venv .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest/bin/python --editable '.[dev]' \
		$(addprefix --upgrade-package=,torch lightning pytorch-lightning torchmetrics)
	.venv-newest/bin/pytest -q -n $(WORKERS) --dist worksteal -m '$(QUICK)' $(PYTEST_ARGS)

# `SIMULATOR` is a folder whose `run` script makes a CPU build of torch show CUDA devices.
SIMULATOR ?= ../shared/simulated_gpu
GPU_TESTS := -m gpu tests/gpu tests/staging tests/saving/test_overlap.py tests/torch_state tests/frozen

test-simulated-gpu: .venv/has-dev
ifeq ($(wildcard $(SIMULATOR)/run),)
	@echo "There is no $(SIMULATOR), so the GPU tests have not run on simulated devices."
else
	$(SIMULATOR)/run $(BIN)/pytest -q -rs $(GPU_TESTS)
endif

test-install: .venv/has-dev
	TORCH='$(TORCH)' $(BIN)/pytest -q -n 2 -m install

campaign: .venv/has-dev
	$(BIN)/python -m tests.campaign $(CAMPAIGN_ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-dev
	$(BIN)/python docs/make_reference.py
	$(BIN)/mkdocs build

picture: .venv/has-dev
	$(BIN)/python -m benchmarks.picture docs/killed.png

format: .venv/has-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/has-bench
	$(BIN)/python -m benchmarks --chart runs/benchmarks.png

kill-trial: .venv/has-dev
	$(BIN)/python -m benchmarks.kills

# No set-up: this uses the packages that $(PYTHON) has.
gpu:
	$(PYTHON) -m benchmarks.gpu
