FAULTS ?= 200
SECONDS ?= 300
# Most of a lab test is waiting for etcd's timers, so more run at once than there are cores.
TEST_THREADS ?= 4
# The folder with the etcd and etcdutl that go into the image.
ETCD ?= target/tools/etcd-3.5
TARGET := x86_64-unknown-linux-gnu
STATIC := target/$(TARGET)/release/quorumd

.PHONY: build static dist dist-test tools test test-newer-etcd cloud-test demo chaos simulate mutants fuzz bench image image-test qemu

build:
	cargo build --locked --release --bin quorumd

# Without --target, the flag would reach the procedural macros too, which cannot be static.
static:
	RUSTFLAGS="-C target-feature=+crt-static" cargo build --locked --release --bin quorumd --target $(TARGET)

tools:
	tests/fetch-tools etcd-3.5 etcd-3.4 talosctl kube-apiserver weed promtool moto nft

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
	tests/fetch-tools etcd-3.5
	cargo build --locked --bin quorumd --example demo
	target/debug/examples/demo target/debug/quorumd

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
	$(if $(filter file,$(origin ETCD)),tests/fetch-tools etcd-3.5)
	image/build $(STATIC) $(ETCD) target/image

image-test qemu: image
	image/install-tools qemu
	tests/fetch-tools etcd-3.5 talosctl
	cargo build --locked --example $@
	target/debug/examples/$@ $(STATIC) $(CASES)

dist: static
	packaging/dist $(STATIC) target/dist

dist-test: dist
	tests/fetch-tools etcd-3.5
	cargo build --locked --example demo
	packaging/check
	packaging/check-on-debian

# What it finds goes into tests/fuzz/cases, where the tests replay it.
fuzz:
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/tests/fuzz/instrument cargo build --locked --package fuzz
	mkdir -p target/fuzz-corpus
	target/debug/fuzz -max_total_time=$(SECONDS) -timeout=10 -artifact_prefix=tests/fuzz/cases/ target/fuzz-corpus tests/fuzz/cases

bench: static
	tests/fetch-tools etcd-3.5 weed
	cargo build --locked --example bench
	target/debug/examples/bench $(STATIC) $(CASES)
