# The environments that only the benchmarks need. The Makefile includes this file, and
# `python -m benchmarks --install` makes those that the chosen cases ask for.

.venv-field/ready: requirements-field.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r requirements-field.txt
	touch $@

# These two pin old dependencies.
.venv-sample-factory/ready: $(SOURCES)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q torch==2.13.0
	$(@D)/bin/pip install -q -e . sample-factory==2.1.1 numba
	touch $@

.venv-tf-agents/ready: $(SOURCES)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e . tf-agents==0.19.0 tensorflow-cpu==2.15.1
	touch $@

$(addsuffix /harmless-ready,.venv $(OTHERS)): %/harmless-ready: %/ready requirements-harmless.txt
	$*/bin/python -m pip install -q -r requirements-harmless.txt
	touch $@
