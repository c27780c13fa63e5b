# Each target makes the environment that it needs. ARGS goes to the command: `make example ARGS="--max_steps 100"`.
BIN := .venv/bin
ENV := .venv/.installed
PEERS := .venv-peers/.installed
UV := .venv-uv/bin/uv

# uv leaves modules to be compiled at their first import, and the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

# What each pairing installs beside the plain requirements.
PAIRINGS := formers both paddle2 cuda
NEEDS_formers := paddlepaddle==3.3.1 --extra paddleformers
NEEDS_both := paddlepaddle==3.3.1 --extra paddlenlp
NEEDS_paddle2 := paddlepaddle==2.6.2 --extra paddlenlp2
NEEDS_cuda := paddlepaddle-gpu==2.6.2 nvidia-cuda-runtime-cu11==11.8.89 "numpy<2" "protobuf<7" setuptools

EXAMPLE := examples/finetune_causal_lm.py
CAP := 256MiB
CAPPED := $(BIN)/python -m tests.emulated_device --cap $(CAP) $(EXAMPLE) --device npu --bf16 --fp16_opt_level O2 \
	--sequence_length 32 --held_out_sequences 4 --max_steps 4 --logging_steps 1
LONG := $(CAPPED) --lora --flash_attention --recompute --offload_parameters \
	--sequence_length 1024 --held_out_sequences 0 --max_steps 1 --warmup_ratio 0
LONG_LOG := build/example-capped-long.log
STOCK_LOG := build/example-capped-stock.log
RANK_LOGS := build/example-ranks
RANK_SECONDS := 300

.PHONY: example example-lora example-classify example-dpo example-capped example-ranks test test-pairings lint bench
.PHONY: environment pairing-environments $(PAIRINGS:%=test-pairing-%)

example: $(ENV)
	$(BIN)/python $(EXAMPLE) --offload_optimizer $(ARGS)

example-lora: $(ENV)
	$(BIN)/python $(EXAMPLE) --lora --flatten_param_grads --python_docs answers --learning_rate 1e-3 $(ARGS)

example-classify: $(ENV)
	$(BIN)/python examples/classify_text.py --offload_optimizer $(ARGS)

example-dpo: $(ENV)
	$(BIN)/python examples/align_with_dpo.py --offload_auto $(ARGS)

# The script of `make example` on an emulated accelerator that is too small even for the weights.
example-capped: $(ENV)
	@mkdir -p build
	@echo "== Without a flag, $(CAP) must be too little. The output is in $(STOCK_LOG)."
	! $(CAPPED) $(ARGS) > $(STOCK_LOG) 2>&1
	@grep '^MemoryError' $(STOCK_LOG) || { tail -n 30 $(STOCK_LOG); echo "That is no MemoryError."; exit 1; }
	@echo "== With --offload_parameters and --offload_activations, it must train."
	$(CAPPED) --offload_parameters --offload_activations $(ARGS)
	@echo "== For LoRA on 1,024 tokens, streaming the weights must be too little. The output is in $(LONG_LOG)."
	! $(LONG) $(ARGS) > $(LONG_LOG) 2>&1
	@grep '^MemoryError' $(LONG_LOG) || { tail -n 30 $(LONG_LOG); echo "That is no MemoryError."; exit 1; }
	@echo "== With --offload_activations, which takes the logits in pieces, it must train."
	$(LONG) --offload_activations $(ARGS)
	@echo "== LoRA must train on a base that is rounded to 4 bits."
	$(CAPPED) --lora --learning_rate 1e-3 --offload_frozen_bits 4 $(ARGS)

# A one-card script on two ranks of this machine. The launcher shows rank 0's output, and keeps a log for each rank.
example-ranks: $(ENV)
	rm -rf $(RANK_LOGS)
	GLOO_SOCKET_IFNAME=lo timeout --foreground $(RANK_SECONDS) $(BIN)/python -m paddle.distributed.launch \
		--host 127.0.0.1 --nproc_per_node 2 --log_dir $(RANK_LOGS) \
		examples/train_on_two_ranks.py --auto_dp --auto_dp_sharding_level 3 $(ARGS)

# A file stays in one process, because its tests share their multi-rank jobs. tests/conftest.py orders the files.
test: $(ENV)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# One of them: `make test-pairings PAIRINGS=paddle2`. The short form: `make test-pairings SHORT=1`.
# With `--jobs 2`, two run side by side.
test-pairings: $(PAIRINGS:%=test-pairing-%)

$(PAIRINGS:%=test-pairing-%): test-pairing-%: .venv-pairing-%/.installed
	.venv-pairing-$*/bin/python -m pytest -p no:cacheprovider --confcutdir tests/pairings tests/pairings \
		--ignore tests/pairings/test_install.py $(ARGS)

pairing-environments: $(PAIRINGS:%=.venv-pairing-%/.installed)

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(ENV) $(PEERS)
	$(BIN)/python -m benchmarks $(ARGS)

environment: $(ENV)

$(ENV): setup.py requirements.txt | $(UV)
	python3 -m venv .venv
	$(UV) pip install --quiet --python .venv paddlepaddle==3.3.1 -e ".[paddlenlp,dev]"
	touch $@

$(PEERS): benchmarks/requirements.txt
	python3 -m venv .venv-peers
	.venv-peers/bin/python -m pip install -r $<
	touch $@

$(UV):
	python3 -m venv .venv-uv
	.venv-uv/bin/python -m pip install uv

# The two trainers' requirements conflict, so the second goes over the first, as it does on a user's machine.
.venv-pairing-%/.installed: setup.py requirements.txt | $(UV)
	$(UV) venv --quiet --clear --python python3 $(@D)
	$(UV) pip install --quiet --python $(@D) -r setup.py pytest $(NEEDS_$*)
	$(if $(filter both,$*),$(UV) pip install --quiet --python $(@D) paddleformers==1.2.0)
	touch $@
