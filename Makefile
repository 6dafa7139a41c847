PYTHON ?= python3
# The main suite and Colab's versions may have another interpreter than the other environments.
MAIN_PYTHON ?= $(PYTHON)
MAIN ?= .venv
BIN := $(MAIN)/bin
WIDE := build/wide/bin
CUDA := PYTHONPATH=build/hub build/cuda/bin
OLDEST := build/oldest/bin
COLAB := build/colab/bin
# This release has a CPU build. Where pip offers only the CUDA one, add PyTorch's CPU index here.
TORCH ?= torch==2.13.0
# Each process takes up to about 4 GiB.
PYTEST := pytest --numprocesses 2 --dist worksteal
CONTRACT := $(addprefix tests/,backends/test_contract.py backends/test_other_backends.py \
                               estimation/test_named_gpus.py backends/test_autotuning.py \
                               estimation/test_later_steps.py serialize/test_best_models.py \
                               compat/test_probes.py \
                               training/test_same_result.py training/test_fitting.py \
                               training/test_independence.py)
# The other tests of missing hooks are the same on every backend.
HOOK := tests/compat/test_missing_hooks.py::test_without
CONTRACT += $(HOOK)_prediction_trials_run_and_estimates_say_why \
            $(HOOK)_jaxs_state_it_is_found_out_another_way \
            $(HOOK)_keras_default_device_a_search_is_refused \
            tests/meters/test_process_family.py::test_the_batches_of_a_data_loaders_workers_count
CORE := $(addprefix tests/,backends/test_contract.py tuning/test_drop_in.py tools/test_batch_size.py \
                           serialize/test_captured_objects.py estimation/test_estimate.py \
                           estimation/test_prediction.py estimation/test_later_steps.py \
                           estimation/test_lower_bound.py compat/test_probes.py)
SHORT := $(addprefix tests/,backends/test_short_run.py backends/test_autotuning.py compat/test_probes.py)
QUICK := $(addprefix tests/,test_structure.py test_links.py budget/test_budget.py \
                            budget/test_known_gpus.py estimation/test_fusion.py \
                            executors/test_retry.py executors/test_scheduler.py \
                            estimation/test_liveness.py reporting/test_selection.py)

.PHONY: demo test test-quick test-backends test-cluster test-oldest test-colab test-gpu-compile test-gpu lint benchmarks

demo: $(MAIN)/installed
	$(BIN)/memtune demo

test: $(MAIN)/installed
	$(BIN)/$(PYTEST) --ignore tests/backends/test_short_run.py

test-quick: $(MAIN)/installed
	$(BIN)/pytest --without-keras $(QUICK)

test-backends: build/wide/installed
	KERAS_BACKEND=jax $(WIDE)/$(PYTEST) $(CONTRACT)
	KERAS_BACKEND=torch $(WIDE)/$(PYTEST) $(CONTRACT)

test-cluster: build/wide/installed
	$(WIDE)/$(PYTEST) tests/executors/test_cluster.py tests/backends/test_contract.py -k "cluster or data_loader"

test-oldest: build/oldest/installed
	$(OLDEST)/$(PYTEST) $(CORE)

test-colab: build/colab/installed
	for backend in tensorflow jax torch; do KERAS_BACKEND=$$backend $(COLAB)/$(PYTEST) $(SHORT) || exit; done

# JAX's CUDA wheels take 6 GB, so .ci/run leaves this out. It needs no GPU.
test-gpu-compile: build/cuda/installed build/hub/installed
	for backend in tensorflow jax; do KERAS_BACKEND=$$backend $(CUDA)/$(PYTEST) -m gpu_compile || exit; done

# On a machine with a GPU, in the environment whose backends can use it.
test-gpu:
	$(PYTHON) tests/on_gpu.py gpu-results.json

lint: $(MAIN)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmarks: $(MAIN)/installed $(addsuffix /installed,build/wide build/oldest build/cuda build/hub build/data)
	for name in small_trials caller_memory large_array bookkeeping tracking large_table \
	            pruned_search rescued_search estimates budget_boundary batch_size; do $(BIN)/python benchmarks/$$name.py || exit; done
	$(BIN)/python benchmarks/pruned_search.py 5
	$(BIN)/python benchmarks/live_view.py
	PYTHONPATH=build/data $(BIN)/python benchmarks/against_the_clock.py
	PYTHONPATH=build/data $(BIN)/python benchmarks/deployment.py
	$(if $(LCBENCH),PYTHONPATH=build/data $(BIN)/python benchmarks/learning_curves.py $(LCBENCH))
	$(BIN)/python benchmarks/trial_estimates.py 36 1008 1 1
	$(BIN)/python benchmarks/trial_estimates.py 10 1010 1 2
	KERAS_BACKEND=jax $(WIDE)/python benchmarks/trial_estimates.py
	KERAS_BACKEND=torch $(WIDE)/python benchmarks/trial_estimates.py
	$(WIDE)/python tests/private_network.py $(WIDE)/python benchmarks/cluster.py
	$(OLDEST)/python benchmarks/memory_curves.py
	for backend in tensorflow torch jax; do \
	  KERAS_BACKEND=$$backend PYTHONPATH=build/hub $(WIDE)/python benchmarks/making_it_fit.py || exit; done
	$(CUDA)/python benchmarks/gpu_compiler.py --compile
	for backend in tensorflow jax; do KERAS_BACKEND=$$backend $(CUDA)/python benchmarks/gpu_plans.py || exit; done

$(MAIN)/installed: PACKAGES = --editable '.[test,dev]'
build/wide/installed: PACKAGES = $(TORCH) --editable '.[test,jax,torch,ray]'
build/oldest/installed: PACKAGES = 'tensorflow==2.19.*' 'tensorboard==2.19.*' keras==3.10.0 --editable '.[test]'
build/colab/installed: PACKAGES = 'tensorflow==2.20.*' keras==3.13.2 jax==0.7.2 'torch==2.11.*' --editable '.[test]'
build/cuda/installed: PACKAGES = 'jax[cuda12]' --editable '.[test]'

INTERPRETER = $(if $(filter $(MAIN) build/colab,$*),$(MAIN_PYTHON),$(PYTHON))

# The benchmarks take only data from the first two. The others run a surrogate and exported models.
build/data/installed: $(MAIN)/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/data mnist1d plotnine onnxruntime ai-edge-litert
	touch $@

# Later releases of keras-hub import names that Keras 3.16 no longer has.
build/hub/installed: $(MAIN)/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/hub keras-hub==0.22.2 regex
	touch $@

%/installed: pyproject.toml
	$(INTERPRETER) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("memtune needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $*/bin/pip || $(INTERPRETER) -m venv $*
	$*/bin/pip install --quiet $(PACKAGES)
	touch $@
