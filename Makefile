PYTHON ?= python3

.PHONY: play demo test quick lint install

play demo test quick lint install:
	$(PYTHON) bootstrap.py $@
