# make demo    build, move checked data through the plugin on loopback, and show the speed
# make test    run every test that needs no GPU
# make lint    check the format, lints and documentation of all code
#
# Each installs what it lacks: see scripts/setup.

# The NCCL whose built-in transports the tests and benchmarks compare with.
export LIBNCCL ?= $(CURDIR)/.venv/libnccl.so.2
RELEASE := $(abspath $(or $(CARGO_TARGET_DIR),target))/release

.PHONY: build demo test test-rdma lint

build:
	@scripts/setup build
	cargo build --release --locked

demo: build
	@scripts/setup nccl || echo "Going on without NCCL to compare with."
	@if [ -e "$(LIBNCCL)" ]; then set -- --against "$(LIBNCCL)"; fi; \
		"$(RELEASE)/rustnet" bench --time 50 "$$@"
	@printf '\nTo use it with NCCL:\n\n    export NCCL_NET_PLUGIN=%s\n\n' "$(RELEASE)/librustnet.so"

test:
	@scripts/setup build nccl test
	cargo test --workspace --locked --no-fail-fast
	@$(MAKE) --no-print-directory test-rdma

# The tests that need real verbs, in an emulated guest. ONLY=WORD picks some.
test-rdma:
	@scripts/setup build nccl
	cargo test --workspace --locked --test soft_roce \
		--config 'target."cfg(all())".runner = ["$(CURDIR)/scripts/with-soft-roce"]' \
		-- --test-threads=1 $(ONLY)

lint:
	@scripts/setup build lint
	@scripts/lint
