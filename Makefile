PYTHON ?= python3
BIN := .venv/bin
EXTRAS := cpu,rtx,ray,export,verify,eval,tables,s3,http,serve,dev
SOURCES := scoring runtime store evaluate export engines
DEMO := build/demo

# The tests start many interpreters, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test pytest quick lint types

install: .venv/installed

# decider-ai is the tests' oracle, and its dependencies need CUDA.
# pip compiles on one core and compileall on all. A few packages ship files that do not compile.
.venv/installed: pyproject.toml constraints.txt $(wildcard runtime/backends/ort/kernels/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[$(EXTRAS)]'
	$(BIN)/pip install --quiet --no-compile -c constraints.txt --no-deps decider-ai
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|rllib|transformers/models)/' .venv/lib || true
	touch $@

demo: install
	$(BIN)/s1rt compile fixtures/vela/toy -o $(DEMO)/vela
	$(BIN)/s1rt ask $(DEMO)/vela --questions fixtures/demo/questions.json --text "My card was charged twice."
	$(BIN)/s1rt ask $(DEMO)/vela --redact --text "I am Nora Lind. Write to nora@example.com or call 202-555-0143."
	$(BIN)/s1rt eval $(DEMO)/vela fixtures/demo/test.jsonl \
		--min team.accuracy=0.9 --min injection.accuracy=0.9 --min pii.f1=0.85
	@echo
	@echo "This model is a toy. It was trained and evaluated on generated tickets, and it knows only the three"
	@echo "questions in fixtures/demo/questions.json. Do not use it to protect real data."
	@echo
	PATH="$(CURDIR)/$(BIN):$$PATH" examples/trained_demo.sh $(DEMO)

# The tests keep their traces, engines and kernels here, by the digest of all that made them. Unused ones go after a day.
export S1RT_TEST_CACHE ?= $(CURDIR)/build/test-cache

test: install
	@find $(CURDIR)/build/test-cache -mindepth 2 -maxdepth 2 -mtime +0 -exec rm -rf {} + 2>/dev/null || true
	$(MAKE) --no-print-directory -j 2 lint pytest

pytest: install
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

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
		s1rt $(CURDIR)/benchmarks $(CURDIR)/examples/toy && \
	$(CURDIR)/$(BIN)/lint-imports --config $(CURDIR)/pyproject.toml --no-cache --no-logo
