# Builds and installs libhaltgate. Needs cargo, a C compiler and GNU binutils.
#
#   make install PREFIX=/opt/haltgate [DESTDIR=/staging] [PROFILE=dev]

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DOCDIR ?= $(PREFIX)/share/doc/haltgate
PROFILE ?= release
CARGO ?= cargo
OBJCOPY ?= objcopy
CARGO_TARGET_DIR ?= ../target

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../Cargo.toml)
ABI := $(shell sed -n 's/^.define HALTGATE_ABI_VERSION //p' include/haltgate.h)
EXPORTS := ${shell sed -n 's/^[a-z].*[ *]\(haltgate_[a-z_]*\)(.*/\1/p' include/haltgate.h}
SONAME := libhaltgate.so.$(ABI)
SYSTEM_LIBS := -lpthread -ldl -lm

OUT := $(CARGO_TARGET_DIR)/$(patsubst dev,debug,$(PROFILE))
BUILD := $(OUT)/libhaltgate
CARGO_FLAGS := --locked -p gate-ffi --target-dir $(CARGO_TARGET_DIR)
FILL := sed -e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@INCLUDEDIR@|$(INCLUDEDIR)|' \
	-e 's|@VERSION@|$(VERSION)|' -e 's|@SONAME@|$(SONAME)|' -e 's|@SYSTEM_LIBS@|$(SYSTEM_LIBS)|'
# Outputs appear whole, since cargo's lock does not keep two makes out of each other's way.
DRAFT := $(BUILD)/draft-$(shell echo $$PPID)

.PHONY: all install header bench FORCE
.DELETE_ON_ERROR:

all: $(BUILD)/$(SONAME) $(BUILD)/libhaltgate.a

$(OUT)/libgate_ffi.a: FORCE
	$(CARGO) build $(CARGO_FLAGS) --profile $(PROFILE)

# Cargo's archive has thousands of global symbols, Rust's runtime among them, which would clash with
# any other Rust library in the host. So it becomes one object, in which only the exports are global.
#  - Section groups are dissolved, or a later link would swap ours for the other library's.
#  - Embedded bitcode is dropped, since it is no longer valid once joined.
$(BUILD)/haltgate.o: $(OUT)/libgate_ffi.a include/haltgate.h Makefile
	mkdir -p $(BUILD)
	@$(LD) -r --force-group-allocation $(EXPORTS:%=--require-defined=%) -o $(DRAFT).o $<
	$(OBJCOPY) --wildcard --keep-global-symbol='haltgate_*' -R .llvmbc -R .llvmcmd $(DRAFT).o
	mv $(DRAFT).o $@

$(BUILD)/libhaltgate.a: $(BUILD)/haltgate.o
	$(AR) rcs $(DRAFT).a $<
	mv $(DRAFT).a $@

# nodelete: the link's thread and the fork handler may outlive a dlclose.
$(BUILD)/$(SONAME): $(BUILD)/haltgate.o
	$(CC) -shared $(LDFLAGS) -Wl,--gc-sections,-soname,$(SONAME),-z,defs,-z,nodelete,-z,relro,-z,now \
		-o $(DRAFT).so $< $(SYSTEM_LIBS)
	mv $(DRAFT).so $@

install: all
	$(if $(filter-out /%,$(LIBDIR) $(INCLUDEDIR)),$(error PREFIX must be absolute, with no spaces))
	install -Dm644 -t "$(DESTDIR)$(INCLUDEDIR)" include/haltgate.h include/haltgate.hpp
	install -Dm644 -t "$(DESTDIR)$(DOCDIR)" LICENSE
	install -Dm644 -t "$(DESTDIR)$(LIBDIR)" $(BUILD)/libhaltgate.a
	install -Dm755 -t "$(DESTDIR)$(LIBDIR)" $(BUILD)/$(SONAME)
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libhaltgate.so"
	set -e; cd packaging; for template in pkgconfig/*.in cmake/haltgate/*.in; do \
		$(FILL) $$template | install -Dm644 /dev/stdin "$(DESTDIR)$(LIBDIR)/$${template%.in}"; \
	done

header:
	HALTGATE_WRITE_HEADER=1 $(CARGO) test $(CARGO_FLAGS) --test header header_matches

$(BUILD)/caller.so: benches/caller.c $(BUILD)/$(SONAME)
	$(CC) -O2 -fPIC -shared -Wall -Wextra -Iinclude -Wl,-rpath,'$$ORIGIN' -o $@ $^

# The control plane only hands out a lease, so any build of it will do.
HALTGATE_BIN ?= $(CARGO_TARGET_DIR)/debug/haltgate
$(CARGO_TARGET_DIR)/debug/haltgate: FORCE
	$(CARGO) build --locked -p gate-control --target-dir $(CARGO_TARGET_DIR)

bench: $(BUILD)/caller.so $(HALTGATE_BIN)
	$(CARGO) bench $(CARGO_FLAGS) --bench overhead -- $(abspath $^)
