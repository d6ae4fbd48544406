# Everything here needs only cargo and a C compiler. cargo fetches the rest.

.PHONY: test test-quickstart lint bench

test:
	cargo test --locked

# Downloads the model, and fails if any token follows a stop.
test-quickstart:
	cargo test --locked --release -p quickstart
	cargo run --locked --release -p quickstart

lint:
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --release -p quickstart --all-targets --no-deps -- -D warnings

bench:
	cargo bench --locked -p gate-core --bench token_path
	cargo bench --locked -p gate-control --bench refill
