# Each target first installs what it needs and lacks: see scripts/dependencies.sh.

# HINDSIGHT=PATH names a ready binary to package or to try.
ifndef HINDSIGHT
HINDSIGHT = $${CARGO_TARGET_DIR:-target}/release/hindsight
BUILD_FIRST = build
endif

build:
	@scripts/dependencies.sh build
	cargo build --release --locked

demo:
	@scripts/dependencies.sh demo
	@scripts/demo.sh

# Many tests mostly wait, so one more runs than there are processors.
test: export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 1)))
test:
	@scripts/dependencies.sh test
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	scripts/check-scripts.sh
	scripts/check-python.sh
	cargo test --workspace --locked --no-fail-fast $(FEATURES)

test-all:
	@scripts/dependencies.sh kernel
	HINDSIGHT_TEST_ALL=1 $(MAKE) test FEATURES='--features slow-tests'
	scripts/check-fuzz.sh

bench:
	@scripts/dependencies.sh bench
	cargo bench --locked --bench overhead --bench time_travel --bench jobs
	benches/explore.sh
	benches/kernel.sh
	benches/detectors/run.sh

flight: $(BUILD_FIRST)
	@scripts/dependencies.sh bench
	benches/flight/run.py "$(HINDSIGHT)"

recipes:
	@scripts/dependencies.sh recipes
	cargo test --locked --test main ci::recipes -- --include-ignored

page:
	@scripts/dependencies.sh page
	cargo test --locked --test main causes::page -- --include-ignored

slurm: build
	@scripts/dependencies.sh slurm
	examples/slurm/single-node.sh "$${CARGO_TARGET_DIR:-target}/release/hindsight"

determinism:
	@scripts/dependencies.sh test
	HINDSIGHT_TEST_RUNS=100 cargo test --release --locked --features slow-tests --test main simulation::determinism

gallery:
	@scripts/dependencies.sh test
	HINDSIGHT_TEST_RUNS=1000 cargo test --release --locked --features slow-tests --test main -- gallery sqlite

races: $(BUILD_FIRST)
	@scripts/dependencies.sh races
	HINDSIGHT="$$(realpath "$(HINDSIGHT)")" examples/races/explore.sh

anchors:
	@scripts/dependencies.sh test
	cargo test --release --locked --test main -- --ignored direct::every_ gdb::anchors

scale: build
	@scripts/scale.sh

deb: $(BUILD_FIRST)
	@scripts/dependencies.sh package
	@scripts/deb.sh "$(HINDSIGHT)" "$${CARGO_TARGET_DIR:-target}/debian"

install-check: $(BUILD_FIRST)
	@scripts/dependencies.sh package
	cargo package --locked --allow-dirty -p vassert-guest
	scripts/install-check.sh deb "$(HINDSIGHT)"
	scripts/install-check.sh cargo

soak: $(BUILD_FIRST)
	@scripts/dependencies.sh soak
	scripts/soak.sh "$(HINDSIGHT)"
	scripts/soak-apache.sh "$(HINDSIGHT)"

standard-kvm:
	@scripts/dependencies.sh test
	@scripts/dependencies.sh qemu
	scripts/standard-kvm.sh $(TESTS)

other-cpu: $(BUILD_FIRST)
	@scripts/dependencies.sh qemu
	scripts/other-cpu.sh "$(HINDSIGHT)"

debuggers:
	@scripts/dependencies.sh test
	scripts/debuggers.sh $(or $(RELEASES),trixie sid)

fuzz:
	@scripts/dependencies.sh fuzz
	scripts/fuzz.sh $(TARGETS)

.PHONY: build demo test test-all bench flight recipes page slurm determinism gallery races anchors scale
.PHONY: deb install-check soak standard-kvm other-cpu debuggers fuzz
.NOTPARALLEL:
