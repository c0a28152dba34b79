# Fails when a new JAX breaks the library, or has no kernels yet. docs/compiler.md says how to admit one.
name: Newest JAX
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
jobs:
  check:
    runs-on: ubuntu-latest
    env:
      JAX_PLATFORMS: cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install ".[test]"
      # In a step of its own, pip upgrades past the bounds that gymnax and others put on JAX.
      - run: pip install --upgrade jax jaxlib flax optax orbax-checkpoint
      - name: The kernels are on
        run: pytest -n0 tests/compiler/test_compiler_fallback.py::test_this_jax_gets_kernels
      - name: Random programs
        if: ${{ !cancelled() }}
        run: python tests/compiler/random_programs.py --minutes 10 --first-seed $((GITHUB_RUN_NUMBER * 1000))
      - name: Tests
        if: ${{ !cancelled() }}
        run: pytest -m "" --continue-on-collection-errors
