# Needs cargo, a C++17 compiler, pkg-config, micromamba and Python 3.11. All that it fetches and
# builds goes under CACHE.
#
#   make          the program, and the model
#   make fetch    only llama.cpp, and the model
#   make run      serves the requests on standard input
#   make bench    how soon a revoke stops a long prefill

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/haltgate/llama-cpp
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROFILE ?= release
PYTHON ?= python3
CXXFLAGS ?= -O1
LLAMA_BUILD := 9222

CONDA := $(CACHE)/conda-$(LLAMA_BUILD)
VENV := $(CACHE)/venv
BUILD := $(CACHE)/$(PROFILE)
PROGRAM := $(BUILD)/gated-llama
GGUF := $(CACHE)/$(notdir $(MODEL)).gguf
PKG_CONFIG := PKG_CONFIG_PATH=$(BUILD)/lib/pkgconfig:$(CONDA)/lib/pkgconfig pkg-config

.PHONY: all run fetch bench command libhaltgate
.DELETE_ON_ERROR:

all: $(PROGRAM) $(GGUF)

run: all
	@$(PROGRAM) $(GGUF) $(ARGS)

fetch: $(CONDA)/installed $(GGUF)

# For tests and scripts.
command: all
	@printf '%s\n' $(PROGRAM) $(GGUF)

bench: all
	$(if $(HALTGATE_BIN),,cd ../.. && cargo build --locked -p gate-control)
	PYTHONPATH=../../tests $(PYTHON) -m engines.bench_llama_cpp $(PROGRAM) $(GGUF)

$(PROGRAM): $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard *.cpp))
	$(CXX) $(LDFLAGS) -o $@ $^ $$($(PKG_CONFIG) --libs haltgate llama) \
		-Wl,-rpath,$(BUILD)/lib,-rpath,$(CONDA)/lib

$(BUILD)/%.o: %.cpp $(wildcard *.hpp ../../gate-ffi/include/*) | libhaltgate $(CONDA)/installed
	$(CXX) -std=c++17 -Wall -Wextra $(CXXFLAGS) $$($(PKG_CONFIG) --cflags haltgate llama) -c -o $@ $<

libhaltgate:
	$(MAKE) -C ../../gate-ffi install PREFIX=$(BUILD) PROFILE=$(PROFILE)

$(CONDA)/installed:
	micromamba create --yes --quiet --prefix $(CONDA) --override-channels --channel conda-forge \
		'llama.cpp=$(LLAMA_BUILD)=cpu*' nlohmann_json=3.12
	touch $@

$(GGUF): convert.py | $(VENV)/installed
	$(VENV)/bin/python convert.py $(MODEL) $@

$(VENV)/installed: requirements.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@
