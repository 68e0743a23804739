FAULTS ?= 200
# How long `make fuzz` spends on each of the parsers.
SECONDS ?= 60
PARSERS ?= settings wal database bundle report
# Most of a lab test is waiting for etcd's timers, so more run at once than there are cores.
TEST_THREADS ?= 4
# What the static binary, the packages and the image are built for: amd64 or arm64.
ARCH ?= amd64
# The folder with the etcd and etcdutl that go into the image.
ETCD ?= target/tools/etcd-3.5-$(ARCH)
# With KUBERNETES=1, the demo runs Kubernetes too, and the image is the variant that has its programs.
with_kubernetes := $(filter-out 0,$(KUBERNETES))
# The folder with the three programs that go into that variant.
KUBERNETES_DIR ?= target/tools/kubernetes-$(ARCH)
CPU_amd64 := x86_64
CPU_arm64 := aarch64
TARGET := $(or $(CPU_$(ARCH)),$(error ARCH is amd64 or arm64))-unknown-linux-gnu
STATIC := target/$(TARGET)/release/quorumd

.PHONY: build static dist dist-test tools test test-newer-etcd cloud-test demo chaos simulate mutants fuzz bench image image-test qemu

build:
	cargo build --locked --release --bin quorumd

static:
	packaging/static $(TARGET)

tools:
	tests/fetch-tools etcd-3.5 etcd-3.4 talosctl kubernetes kubectl weed promtool moto nft age zstd grub-emu

test: tools
	cargo test --locked -- --test-threads $(TEST_THREADS)

# No package has these releases, so ETCD_3_6_DIR and ETCD_3_7_DIR name folders with their etcd and etcdutl.
test-newer-etcd:
	tests/fetch-tools etcd-3.6 etcd-3.7 etcd-3.5
	cargo build --locked --bin quorumd --example newer-etcd
	target/debug/examples/newer-etcd target/debug/quorumd

cloud-test:
	tests/fetch-tools etcd-3.5 weed moto
	cargo test --locked --test cluster -- --test-threads $(TEST_THREADS) clouds::

demo:
	tests/fetch-tools etcd-3.5 $(if $(with_kubernetes),kubernetes kubectl)
	cargo build --locked --bin quorumd --example demo
	target/debug/examples/demo target/debug/quorumd $(if $(with_kubernetes),kubernetes)

chaos:
	tests/fetch-tools etcd-3.5
	cargo build --locked --bin quorumd --example chaos
	target/debug/examples/chaos target/debug/quorumd $(FAULTS) $(SEED)

simulate:
	cargo test --locked --test simulation -- --nocapture

mutants:
	tests/proof/run-mutants

image: static
	image/install-tools
	$(if $(filter file,$(origin ETCD)),tests/fetch-tools etcd-3.5-$(ARCH))
	$(if $(with_kubernetes),$(if $(filter file,$(origin KUBERNETES_DIR)),tests/fetch-tools kubernetes-$(ARCH)))
	image/build $(STATIC) $(ETCD) target/image $(ARCH) $(if $(with_kubernetes),$(KUBERNETES_DIR))

# With no CASES, image-test runs them all.
has_case = $(and $(filter image-test,$@),$(filter $1,$(or $(CASES),$1)))

image-test qemu: image
	image/install-tools qemu
	tests/fetch-tools etcd-3.5 talosctl
	$(if $(call has_case,arm64),image/install-tools qemu-arm64 && $(MAKE) image ARCH=arm64)
	$(if $(call has_case,kubernetes%),tests/fetch-tools kubectl && $(MAKE) image KUBERNETES=1)
	$(if $(call has_case,convert),tests/build-released)
	cargo build --locked --example $@
	target/debug/examples/$@ $(STATIC) $(CASES)

dist: static
	packaging/dist $(STATIC) $(ARCH) target/dist

dist-test: dist
	tests/fetch-tools etcd-3.5
	cargo build --locked --example demo
	packaging/check
	packaging/check-on-debian

# What it finds goes into tests/fuzz/cases, where the tests replay it.
fuzz:
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/tests/fuzz/instrument cargo build --locked --package fuzz
	set -e; for parser in $(PARSERS); do \
	  mkdir -p target/fuzz-corpus/$$parser; \
	  PARSER=$$parser target/debug/fuzz -max_total_time=$(SECONDS) -timeout=10 -dict=tests/fuzz/dictionary \
	    -artifact_prefix=tests/fuzz/cases/ target/fuzz-corpus/$$parser tests/fuzz/cases; \
	done

bench: static
	tests/fetch-tools etcd-3.5 kubernetes weed age zstd
	cargo build --locked --example bench
	target/debug/examples/bench $(STATIC) $(CASES)
