name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      CI: ${{ matrix.os == 'ubuntu-latest' && 'true' || '' }} # there, the page tests must not skip
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python bootstrap.py test

  newest: # a plain install takes the newest dependencies, and not those in constraints.txt
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: pip install .
      - run: normlab run quick
      - run: normlab watch examples/collapse.py

  oldest: # the oldest torch that is allowed
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install torch==2.4.1 . pytest hypothesis
      - run: pytest tests/live/test_findings.py tests/live/test_loop_faults.py tests/live/test_no_harm.py
      - run: normlab run quick
