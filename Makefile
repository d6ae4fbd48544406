# `make test` needs only cargo and a C compiler. The other targets say what more they need.
# Whatever they fetch goes under CACHE.

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/haltgate
PYTHON ?= python3
export CARGO_TARGET_DIR ?= $(CURDIR)/target
# Without bytecode, every start of vLLM would compile it anew.
export PYTHONDONTWRITEBYTECODE :=

# `make test ETCD=1` adds replicas, and needs protoc, etcd and etcdctl.
FEATURES := $(if $(ETCD),--features gate-control/etcd)

VENV := $(CACHE)/venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --quiet

.PHONY: test test-bindings test-engines test-quickstart lint bench install
.PHONY: control-plane python-package engines quickstart

test:
	cargo test --locked $(FEATURES)

# Python and C. Needs Python 3.11, a C++ compiler, CMake, pkg-config, Valgrind and openssl.
test-bindings: control-plane python-package
	$(PYTEST) tests/python tests/c

# vLLM, transformers, llama.cpp and the quick start's server, on a real model.
# Needs micromamba as well, and 9 GB of disk. An engine keeps one core busy, so two run at once.
test-engines: control-plane engines quickstart
	$(PYTEST) --numprocesses 2 --dist loadfile tests/engines

# Downloads the model, and fails if any token follows a stop.
test-quickstart:
	cargo test --locked --release -p quickstart
	cargo run --locked --release -p quickstart

lint: engines
	cargo fmt --all --check
	cargo clippy --locked --workspace --exclude quickstart --all-targets $(FEATURES) -- -D warnings
	cargo clippy --locked -p gate-control -- -D warnings
	cargo clippy --locked --release -p quickstart --all-targets --no-deps -- -D warnings
	$(BIN)/ruff format --check --no-cache
	$(BIN)/ruff check --no-cache
	$(BIN)/mypy --cache-dir $(CACHE)/mypy

# Needs protoc, etcd and valkey-server too. A missed target shows in its row, and stops nothing.
bench: FIGURES := cargo run --locked --release -p haltgate-benches --features cedar,etcd --bin
bench: export PYTHONPATH := $(CURDIR)/tests:$(CURDIR)/tests/engines
bench: control-plane engines
	$(FIGURES) in-process || [ $$? = 3 ]
	$(FIGURES) networked -- --plot docs/stops.svg || [ $$? = 3 ]
	cargo bench --locked -p gate-control --bench refill
	$(BIN)/python gate-python/benches/token_path.py
	$(BIN)/python gate-python/benches/vllm_step.py
	$(BIN)/python gate-python/benches/vllm_throughput.py
	$(BIN)/python gate-python/benches/availability.py
	$(MAKE) -C gate-ffi bench
	$(MAKE) -C examples/llama-cpp bench PYTHON=$(BIN)/python

# libhaltgate, its headers, and its pkg-config and CMake files: make install PREFIX=/opt/haltgate
install:
	$(MAKE) -C gate-ffi install

control-plane:
	cargo build --locked $(FEATURES)

quickstart:
	cargo build --locked --release -p quickstart

python-package: $(VENV)/tools
	$(BIN)/pip install --quiet ./gate-python

engines: python-package
	tests/engines/setup $(VENV)

$(VENV)/tools: tests/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement $<
	touch $@
