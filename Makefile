# `make test` needs only cargo and a C compiler. The other targets say what more they need.
# Whatever they fetch goes under CACHE.

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/haltgate
PYTHON ?= python3
export CARGO_TARGET_DIR ?= $(CURDIR)/target
# Without bytecode, every start of vLLM would compile it anew.
export PYTHONDONTWRITEBYTECODE :=

# `make test ETCD=1` adds replicas, and needs protoc, etcd and etcdctl.
FEATURES := $(if $(ETCD),--features gate-control/etcd)
# How the Python package and `test-packages` are built. Only `bench` needs `release`.
PACKAGE_PROFILE := dev
# The release of vLLM to test on: `make test-engines VLLM=0.35.0`. It replaces any other in VENV.
VLLM ?= 0.36.0

SGLANG ?= 1.0.1
VENV := $(CACHE)/venv
export CODING_AGENTS := $(CACHE)/coding-agents
export SGLANG_VENV := $(CACHE)/sglang
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --quiet
# A test keeps one core busy at most, so two files run at once.
PYTEST_IN_PAIRS := $(PYTEST) --numprocesses 2 --dist loadfile
UV_INSTALL := UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --quiet --python $(BIN)/python
TOOLS := $(CACHE)/tools
LITELLM := $(CACHE)/litellm/bin/litellm
export PATH := $(PATH):$(TOOLS)/bin

.PHONY: test test-agents test-bindings test-console test-engines test-vllm test-sglang test-quickstart test-contracts test-packages
.PHONY: lint lint-rust lint-python baselines bench install dist
.PHONY: fetch build control-plane python-package vllm sglang sglang-environment engines quickstart

test:
	cargo test --locked $(FEATURES)

# Python and C. Needs Python 3.11, a C++ compiler, CMake, pkg-config, Valgrind, openssl and Prometheus.
test-bindings: control-plane python-package
	$(PYTEST_IN_PAIRS) tests/python tests/c

# Claude Code, Codex and MCP, on a scripted model. Needs Git and npm.
test-agents: control-plane $(VENV)/tools $(CODING_AGENTS)/installed
	$(PYTEST_IN_PAIRS) tests/agents

# Needs Chromium, and a font.
test-console: control-plane python-package
	$(PYTEST_IN_PAIRS) tests/console

# vLLM, SGLang, transformers, llama.cpp and the quick start's server, on a real model. Needs micromamba
# and promtool as well, and 16 GB of disk.
test-engines: control-plane engines sglang quickstart
	$(PYTEST_IN_PAIRS) tests/engines

# vLLM's part of `test-engines`.
VLLM_TESTS ?= *
test-vllm: control-plane engines
	$(PYTEST_IN_PAIRS) $(foreach part,$(VLLM_TESTS),tests/engines/test_vllm_$(part).py)

# SGLang's part.
test-sglang: control-plane engines sglang
	$(PYTEST) tests/engines/test_sglang_*.py

# Downloads the model, and fails if any token follows a stop.
test-quickstart:
	cargo test --locked -p quickstart
	cargo run --locked -p quickstart

# What others build on: the wire format, the C header, the Python names and the alert rules. Also the crates' layers.
test-contracts: engines $(TOOLS)/installed
	$(PYTEST) tests/architecture tests/compatibility
	promtool check rules deploy/alerts.yml
	promtool test rules tests/metrics/alerts.yml

# Installs each package into a clean place, and stops a stream with it.
test-packages: $(VENV)/tools
	PACKAGE_PROFILE=$(PACKAGE_PROFILE) $(PYTEST) tests/packages

lint: lint-rust lint-python

# The second pass also lints gate-control without etcd.
lint-rust: $(TOOLS)/installed
	cargo fmt --all --check
	cargo deny --locked check licenses sources
	cargo clippy --locked --workspace --exclude quickstart --all-targets $(FEATURES) -- -D warnings
	cargo clippy --locked -p quickstart --all-targets -- -D warnings

# mypy reads the package's source and stubs, so nothing need be built.
lint-python: vllm
	$(BIN)/ruff format --check --no-cache
	$(BIN)/ruff check --no-cache
	$(BIN)/mypy --cache-dir $(CACHE)/mypy

# Adds what is new to the baselines of tests/compatibility, unless something in them is broken.
baselines: engines $(TOOLS)/installed
	$(PYTEST) tests/compatibility
	cp gate-core/protocol/haltgate.proto gate-ffi/include/haltgate.h tests/compatibility/baseline
	$(BIN)/python tests/compatibility/python_names.py

# Needs protoc, etcd, valkey-server and nginx too. A missed target shows in its row, and stops nothing.
bench: PACKAGE_PROFILE := release
bench: FIGURES := cargo run --locked --release -p haltgate-benches --features cedar,etcd --bin
bench: export PYTHONPATH := $(CURDIR)/tests:$(CURDIR)/tests/engines:$(CURDIR)/gate-python/benches
bench: control-plane engines sglang $(LITELLM)
	$(FIGURES) in-process || [ $$? = 3 ]
	$(FIGURES) networked -- --plot docs/reference/stops.svg || [ $$? = 3 ]
	cargo bench --locked -p gate-control --features etcd --bench refill
	cargo bench --locked -p gate-control --features etcd --bench fleet || [ $$? = 3 ]
	$(BIN)/python gate-python/benches/token_path.py
	$(BIN)/python gate-python/benches/middleware.py
	$(BIN)/python gate-python/benches/prompts.py
	$(BIN)/python -m gateways $(LITELLM)
	$(BIN)/python gate-python/benches/vllm_step.py
	$(BIN)/python gate-python/benches/sglang_step.py
	$(BIN)/python gate-python/benches/vllm_api_server.py
	$(BIN)/python gate-python/benches/vllm_throughput.py
	$(BIN)/python gate-python/benches/vllm_rate.py
	$(BIN)/python gate-python/benches/availability.py
	$(MAKE) -C gate-ffi bench
	$(MAKE) -C examples/llama-cpp bench PYTHON=$(BIN)/python

# Wheels of the library and of the command, in DIST. Needs protoc. Zig links them against an old glibc.
DIST ?= dist
DIST_OPTIONS ?= --release --strip --zig --compatibility manylinux_2_28
dist: export PATH := $(BIN):$(PATH)
dist: $(VENV)/tools
	$(if $(findstring --zig,$(DIST_OPTIONS)),$(UV_INSTALL) ziglang==0.14.1)
	maturin build $(DIST_OPTIONS) --out $(DIST) --manifest-path gate-python/Cargo.toml
	maturin build $(DIST_OPTIONS) --out $(DIST) --manifest-path gate-control/Cargo.toml

# libhaltgate, its headers, and its pkg-config and CMake files: make install PREFIX=/opt/haltgate
install:
	$(MAKE) -C gate-ffi install

# The long downloads and the long builds. Neither needs the other, so they can run side by side.
fetch: vllm sglang-environment $(TOOLS)/installed $(CODING_AGENTS)/installed
	$(MAKE) -C examples/llama-cpp fetch

build: quickstart
	cargo test --locked $(FEATURES) --no-run

# Naming a test gives every crate the features that `make test` does, so none is compiled twice.
control-plane:
	cargo build --locked $(FEATURES) --bins --test header

quickstart:
	cargo build --locked -p quickstart

python-package: $(VENV)/tools
	MATURIN_PEP517_ARGS="--profile $(PACKAGE_PROFILE)" $(BIN)/pip install --quiet ./gate-python

vllm: $(VENV)/tools
	tests/engines/setup $(VENV) $(VLLM)

engines: python-package vllm

sglang-environment: $(VENV)/tools
	UV=$(BIN)/uv PYTHON=$(PYTHON) tests/engines/sglang_on_cpu/setup $(SGLANG_VENV) $(SGLANG)

sglang: sglang-environment
	MATURIN_PEP517_ARGS="--profile $(PACKAGE_PROFILE)" $(SGLANG_VENV)/bin/pip install --quiet ./gate-python

$(VENV)/tools: tests/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^uv==' $<)
	$(UV_INSTALL) --requirements $<
	touch $@

# Apart from VENV, whose versions it would change.
$(LITELLM): | $(VENV)/tools
	$(PYTHON) -m venv $(CACHE)/litellm
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --quiet --python $(@D)/python 'litellm[proxy]==1.108.22'

$(CODING_AGENTS)/installed: tests/agents/package.json
	install -D $< $(@D)/package.json
	npm install --prefix $(@D) --no-audit --no-fund
	touch $@

$(TOOLS)/installed: tests/tools.txt
	micromamba create --yes --quiet --prefix $(TOOLS) --override-channels --channel conda-forge --file $<
	touch $@
