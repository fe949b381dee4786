PYTHON ?= python3
BIN := .venv/bin
EXTRAS := cpu,rtx,ray,export,verify,eval,serve,dev
SOURCES := scoring runtime export engines

.PHONY: install demo test quick lint types

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@

demo: install
	$(BIN)/s1rt compile fixtures/vela/tiny -o build/demo/vela
	$(BIN)/s1rt ask build/demo/vela fixtures/demo/vela.json
	$(BIN)/s1rt compile fixtures/cua/tiny/base --adapter fixtures/cua/tiny/adapter/multimodal --family cua-s1 -o build/demo/cua
	$(BIN)/s1rt ask build/demo/cua fixtures/demo/screenshot.json
	@echo "These checkpoints have random weights: the answers show the format and mean nothing."

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

quick: install
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

lint: install types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter do not follow setuptools' package-dir, so they read a tree of links.
types: install
	@tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && \
	cp -rs $(CURDIR)/s1rt "$$tree" && cp -rs $(addprefix $(CURDIR)/,$(SOURCES)) "$$tree/s1rt" && cd "$$tree" && \
	$(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache \
		s1rt $(CURDIR)/benchmarks && \
	$(CURDIR)/$(BIN)/lint-imports --config $(CURDIR)/pyproject.toml --no-cache --no-logo
