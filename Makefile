PYTHON ?= python3
VENV ?= .venv
INSTALL = $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo serve-demo test quick time-tests lint

demo: $(VENV)/.installed
	$(VENV)/bin/laggard diagnose data/gloo-slow-rank

serve-demo: $(VENV)/.serve
	$(VENV)/bin/laggard serve --demo

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile

quick: $(VENV)/.test
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile --quick

# Chooses the quick tests: 90 seconds of them, which two processes run in about a minute.
time-tests: $(VENV)/.test
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile --find-slow 90

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.serve: $(VENV)/.%: $(VENV)/.installed
	$(INSTALL) -e ".[$*]"
	touch $@
