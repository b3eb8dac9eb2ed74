.PHONY: help demo demo-down test test-slow test-upgrade test-kernels test-granite test-frameworks chaos evaluate fuzz lint bench bench-embeddings bench-overhead bench-gateway bench-operator bench-speculation bench-adapters bench-restart gpu-check crds

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-18s %s\n", $$1, $$2 }' Makefile

demo: ## Start a throwaway cluster, deploy a model and print an answer (needs root)
	@scripts/demo

demo-down: ## End the demo's cluster
	@scripts/cluster down

test: ## Run everything that CI runs
	@scripts/test

test-slow: ## Run the tests that CI has no time for
	@scripts/test --slow

test-upgrade: ## Upgrade a real install of the released commit under load (needs root)
	@scripts/test-upgrade

test-kernels: ## Test the NEON and AVX-512 kernels on emulated processors (needs root the first time)
	@scripts/test-kernels

test-granite: ## Compare Granite MoE's real weights with transformers (downloads 2.5 GiB)
	cargo test --locked --workspace --test engine granite_moe -- --ignored --nocapture

test-frameworks: ## Run openai-agents, LangChain, LiteLLM, pydantic-ai and zod's schemas against a server
	@scripts/test-clients --frameworks

chaos: ## Check every answer through 1,000 kills, stalls and bursts, and 200 lost replicas; CHAOS_SEED picks another run
	CHAOS_FAULTS=1000 cargo test --locked --workspace --test recovery --test gateway chaos -- --nocapture

evaluate: ## Run lm-eval and guidellm against a server, and compare the scores with transformers'
	@scripts/test-clients --evaluation

fuzz: ## Fuzz each parser for a minute (needs a C++ compiler)
	@scripts/fuzz

lint: ## Check the Rust, the chart, the shell scripts and the Python
	@scripts/lint

bench: ## Race llama-server and OpenVINO GenAI on 2 cores; ONLY=135M picks races, and CHART=FILE draws the result
	cargo bench --locked --workspace --bench serving

bench-embeddings: ## Race ONNX Runtime and OpenVINO on an embedder
	@scripts/bench-embeddings

bench-overhead: ## Measure the worker's loop and the sidecar, with a back end that takes no time
	cargo bench --locked --workspace --bench overhead

bench-gateway: ## Measure what the gateway adds to a request
	cargo bench --locked --workspace --bench gateway

bench-operator: ## Measure apply to Ready, a wake from zero, and the operator with 1,000 models (needs root)
	@scripts/bench-operator

bench-speculation: ## Measure what drafting tokens from the prompt gains, and what it costs elsewhere
	cargo bench --locked --workspace --bench speculation

bench-adapters: ## Measure a batch that mixes LoRA adapters against the base alone
	cargo bench --locked --workspace --bench adapters

bench-restart: ## Measure a start and a worker's restart on SmolLM2-1.7B (downloads 3.2 GiB)
	cargo bench --locked --workspace --bench restart

gpu-check: ## Check and measure the CUDA back end on this machine's GPU
	@scripts/gpu-check

crds: ## Regenerate crds/, the chart's CRD and manifests/install.yaml
	@scripts/crds
