# Every target first sets up .venv, with the Python of .python-version and the versions of constraints.txt.
# To use a particular interpreter: make run PYTHON=/path/to/python3.14
PYTHON := $(shell cat .python-version)
LOCAL_UV := .uv/bin/uv
UV := $(if $(shell command -v uv),uv,$(LOCAL_UV))
BIN := .venv/bin
PYTEST := $(BIN)/pytest --dist loadgroup

# Without cached bytecode, each process compiles the libraries again, which takes seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick lint constraints

run: .venv/installed
	$(BIN)/nuctl run --output out --force

# The cluster tests mostly wait, so there is one more process than the two cores of CI.
test: .venv/installed
	$(PYTEST) --numprocesses 3

test-quick: .venv/installed
	$(PYTEST) --numprocesses 2 -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

constraints: .venv/pyvenv.cfg
	$(UV) pip compile --quiet --python .venv --upgrade --universal --all-extras --no-annotate \
		--custom-compile-command "make constraints" --output-file constraints.txt pyproject.toml

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(UV) pip install --python .venv --constraint constraints.txt --editable ".[test]"
	touch $@

# The first command finds that Python, or downloads it.
.venv/pyvenv.cfg: .python-version | $(filter $(LOCAL_UV),$(UV))
	@$(UV) run --no-project --python "$(PYTHON)" python -c "" 2>/dev/null || { \
		echo "error: uv can neither find nor download Python ($(PYTHON)). Install Python 3.14 with" \
			"'uv python install 3.14', with 'conda create -n py314 python=3.14' or from python.org." \
			"Then put it on PATH, or run make with PYTHON=/path/to/python3.14." >&2; exit 1; }
	$(UV) venv --quiet --clear --python "$(PYTHON)" .venv

# pip runs outside the checkout, where .python-version cannot make pyenv ask for a Python that it lacks.
$(LOCAL_UV):
	@echo "Installing uv into .uv"
	@cd / && python3 -m pip install --quiet --ignore-requires-python --only-binary uv --target "$(CURDIR)/.uv" uv || { \
		echo "error: pip cannot install uv. Install it as https://docs.astral.sh/uv/ describes," \
			"and run make again." >&2; exit 1; }
