PYTHON ?= python3

.PHONY: demo test quick lint install

demo test quick lint install:
	$(PYTHON) bootstrap.py $@
