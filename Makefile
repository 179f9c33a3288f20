# make demo      build, move checked data through the plugin on loopback, and show the speed
# make test      run every test that needs no GPU
# make test-gpu  run real NCCL, PyTorch and MPI jobs over the plugin
# make lint      check the format, lints and documentation of all code
#
# Each installs what it lacks: see scripts/setup.

# The NCCL whose built-in transports the tests and benchmarks compare with.
export LIBNCCL ?= $(CURDIR)/.venv/libnccl.so.2
RELEASE := $(abspath $(or $(CARGO_TARGET_DIR),target))/release

.PHONY: build demo test test-gpu test-rdma lint

build:
	@scripts/setup build
	cargo build --release --locked

demo: build
	@scripts/setup nccl || echo "Going on without NCCL to compare with."
	@if [ -e "$(LIBNCCL)" ]; then set -- --against "$(LIBNCCL)"; fi; \
		"$(RELEASE)/rustnet" bench --time 50 "$$@"
	@# With a GPU: the user's own NCCL, or else the one above.
	@if nvidia-smi -L 2>/dev/null | grep -q ^GPU; then \
		export LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$(dir $(LIBNCCL))"; \
		"$(RELEASE)/rustnet" nccl --ranks 2 && \
		"$(RELEASE)/rustnet" nccl --compare --sizes 8,64K,1M,16M,256M --plot "$(RELEASE)/nccl.svg"; \
	fi
	@printf '\nTo use it with NCCL:\n\n    export NCCL_NET_PLUGIN=%s\n\n' "$(RELEASE)/librustnet.so"

test:
	@scripts/setup build nccl test
	cargo test --workspace --locked --no-fail-fast
	@$(MAKE) --no-print-directory test-rdma

# LIBNCCL may name several releases. ONLY=PATTERN picks some tests: see gpu/test.
test-gpu: build
	@scripts/setup nccl
	RUSTNET="$(RELEASE)/rustnet" PLUGIN="$(RELEASE)/librustnet.so" gpu/test $(ONLY:%='%')

# The tests that need real verbs, in an emulated guest. ONLY=WORD picks some.
test-rdma:
	@scripts/setup build nccl
	cargo test --workspace --locked --test soft_roce \
		--config 'target."cfg(all())".runner = ["$(CURDIR)/scripts/with-soft-roce"]' \
		-- --test-threads=1 $(ONLY)

lint:
	@scripts/setup build lint
	@scripts/lint
