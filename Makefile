PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
VENV := .venv/python-3.15

.PHONY: run dev demo test test-quick check bench lock postgres

run: .venv/run postgres
	@exec $(BIN)/python manage.py serve --port $(PORT)

dev: export DJANGO_SETTINGS_MODULE ?= portal.development_settings
dev: export FIGURE_PORTAL_DATA ?= .data
dev: .venv/run postgres
	@exec $(BIN)/python manage.py serve --reload --port $(PORT)

demo: .venv/run
	@.ci/need postgres
	@exec $(BIN)/python manage.py demo --port $(PORT)

test: .venv/test
	@.ci/need postgres chromium
	$(BIN)/pytest -n auto $(ARGS)

test-quick: .venv/test postgres
	$(BIN)/pytest -n auto -m "not process" $(ARGS)

check: .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/test
	@.ci/need postgres wrk
	$(BIN)/python -m tests.benchmarks $(ARGS)

lock: .venv/test
	$(BIN)/uv pip compile -q --no-header --no-annotate --universal --upgrade pyproject.toml -o requirements.txt
	$(BIN)/uv pip compile -q --no-header --no-annotate --universal --upgrade pyproject.toml \
		--group test --group bench -c requirements.txt -o tests/requirements.txt

postgres:
	@test -n "$$DATABASE_URL" || .ci/need postgres

# The stamp has the required version in its name, so an environment that an older Python made is replaced.
$(VENV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or later is needed: make PYTHON=python3.15")'
	@PYTHON=$(PYTHON) .ci/need venv
	$(PYTHON) -m venv --clear .venv
	@touch $@

.venv/run: requirements.txt $(VENV)
	$(BIN)/pip install -q -r $<
	@touch $@

.venv/test: tests/requirements.txt $(VENV)
	$(BIN)/pip install -q -r $<
	@touch $@
