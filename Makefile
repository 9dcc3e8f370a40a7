PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
OLDEST := $(VENV)-oldest
TITAN := $(VENV)-titan
PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --ignore tests/live $(TEST_FLAGS)
# A GPU machine often has its own torch and no network, so the two targets for it install nothing.
ON_GPU := PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))

.PHONY: install install-oldest demo replay-example test test-slow test-with-slow test-exhaustive test-oldest test-torchtitan test-gpu test-live lint card bench bench-tiny bench-parallel bench-gpu bench-gate

install: $(INSTALLED)

install-oldest: $(OLDEST)/.installed

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "flatstep needs Python 3.11 or newer; name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0 --editable '.[hf,dev,trainers]'
	@touch $@

demo: $(INSTALLED)
	@scratch=$$(mktemp -d -t flatstep-demo-XXXXXX) && git init --quiet "$$scratch" \
	&& echo "Scratch repository: $$scratch" \
	&& $(BIN)/python -m agent.loop --target cpu --llm none --root "$$scratch" \
	&& echo && git -C "$$scratch" --no-pager log --oneline \
	&& echo && echo "The result is $$scratch/targets/cpu/optimized_models/llama3_tiny_rank0.py"

# The run's workload is a recording, which git never gets. So this makes it again, from a model that it downloads.
replay-example: $(INSTALLED)
	@scratch=$$(mktemp -d -t flatstep-example-XXXXXX) && trap 'rm -rf "$$scratch"' EXIT \
	&& $(BIN)/python benchmarks/record.py minilm "$$scratch" \
	&& $(BIN)/python -m flatstep replay runs/example --root "$$scratch"

test: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "not slow and not exhaustive"

test-slow: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "slow and not exhaustive"

# The two above in one run, which starts the workers and builds the fixtures only once.
test-with-slow: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "not exhaustive"

test-exhaustive: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m exhaustive

# The oldest torch and transformers that pyproject.toml allows, on the tests that meet their differences.
# That torch is a CUDA wheel, which tests/null_device needs.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python $(PYTEST) -m "not slow and not exhaustive" tests/null_device \
		tests/flatten/tracing/test_flattening.py tests/flatstep/models/test_hugging_face.py tests/flatten/tracing/test_parallelism.py \
		tests/bench/recipes/test_recipes.py tests/agent/rewrites/test_rewrites.py tests/cuda/test_graph.py tests/cuda/test_fusion.py \
		tests/flatstep/attaching/test_calls.py tests/flatstep/attaching/test_optimizer.py tests/flatstep/attaching/test_libraries.py
	$(OLDEST)/bin/python $(PYTEST) tests/flatstep/attaching/test_flex_attention.py::test_it_passes_the_gate \
		tests/flatstep/attaching/test_parallel.py::test_a_model_is_served_with_its_collectives

$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet torch==2.11.0 'transformers==5.17.*' --editable '.[hf,dev]'
	@touch $@

test-torchtitan: $(TITAN)/.installed
	$(TITAN)/bin/python -m pytest tests/titan $(TEST_FLAGS)

# torchtitan needs a newer torch than the other tests have.
$(TITAN)/.installed: pyproject.toml tests/titan/requirements.txt
	$(PYTHON) -m venv $(TITAN)
	$(TITAN)/bin/pip install --quiet --requirement tests/titan/requirements.txt --editable '.[dev]'
	$(TITAN)/bin/pip install --quiet --no-deps torchtitan==0.5.0
	@touch $@

test-gpu:
	$(ON_GPU) -m pytest --gpu --verbose --numprocesses 6 tests/cuda \
		-o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true

# Needs llama.cpp's llama-server, on PATH or in LLAMA_SERVER, and downloads a model of 270 MB.
test-live: $(INSTALLED)
	$(BIN)/python -m pytest tests/live

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: $(INSTALLED)
	$(BIN)/python benchmarks/real_speedups.py $(ROWS)

bench-tiny: $(INSTALLED)
	$(BIN)/python benchmarks/speedups.py $(ROWS)

bench-parallel: $(INSTALLED)
	$(BIN)/python benchmarks/parallel_blocks.py $(FLAGS)

card:
	$(ON_GPU) benchmarks/card.py $(PARTS)

bench-gpu:
	$(ON_GPU) benchmarks/gpu_speedups.py $(ROWS)

bench-gate: $(INSTALLED)
	$(BIN)/python benchmarks/gate_trials.py
