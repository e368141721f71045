# Each target makes its own virtual environment under .venv, with the extras that it needs.
PYTHON ?= python3
MOCKGPU ?= gfx1100:pci
PROMPT ?= Hello, I'm a language model,

.PHONY: run test test-conformance test-kernels test-sanitize test-outside lint bench hardware clean

# The prompt travels in the environment, unexpanded, so that neither make nor the shell reads it as code.
run: override export TEXT := $(value PROMPT)
run: .venv/run/ready
	@MOCKGPU='$(MOCKGPU)' .venv/run/bin/baregpu generate -- "$$TEXT"

test: .venv/test/ready
	.venv/test/bin/pytest -n auto --ignore tests/outside --ignore tests/kernels --ignore tests/conformance

test-conformance: .venv/test/ready
	.venv/test/bin/pytest -n auto tests/conformance

test-kernels: .venv/test/ready
	.venv/test/bin/pytest -n auto tests/kernels

# One card for each kind of queue.
test-sanitize: .venv/test/ready
	.venv/test/bin/pytest -n auto tests/conformance --mockgpu-options=sanitize,seed=1 \
		-k 'not (cpu or gfx1201 or sm_86 or sm_89 or sm_120)'

test-outside: .venv/outside/ready
	.venv/outside/bin/pytest -n auto --dist loadfile tests/outside

lint: .venv/test/ready
	.venv/test/bin/ruff check .
	.venv/test/bin/ruff format --check .
	.venv/test/bin/mypy
	.venv/test/bin/lint-imports

bench: .venv/bench/ready
	.venv/bench/bin/python -m benchmarks $(ONLY)

# It must work offline, so it makes an environment only if PYTHON lacks a package. That one sees PYTHON's PyTorch.
hardware:
	@if $(PYTHON) -m tools.hardware.needs; then python='$(PYTHON)'; \
	else $(MAKE) .venv/hardware/ready && python=.venv/hardware/bin/python; fi && \
	$$python -m tools.hardware $(addprefix --device=,$(DEVICE))

clean:
	rm -rf .venv

EXTRAS_run = models,nv
EXTRAS_test = test
EXTRAS_outside = outside
EXTRAS_bench = bench
EXTRAS_hardware = test
OPTIONS_hardware = --system-site-packages

.venv/%/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "baregpu needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv $(OPTIONS_$*) .venv/$*
	.venv/$*/bin/python -m pip install --quiet --editable '.[$(EXTRAS_$*)]'
	@touch $@
