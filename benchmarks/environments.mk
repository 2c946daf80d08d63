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

# pytest-memray's `limit_leaked_objects` needs Python 3.13.3. This needs micromamba.
.venv-pytest-memray/ready: requirements-pytest-memray.txt $(SOURCES)
	test -d $(@D) || micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge python=3.13 pip
	$(@D)/bin/python -m pip install -q -e . -r requirements-pytest-memray.txt
	touch $@
