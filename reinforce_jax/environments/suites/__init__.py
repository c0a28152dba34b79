"""One adapter module per environment suite, named after the suite's prefix and its optional dependency group.

Each module defines `PACKAGE`, the suite's import name; `list_ids()`; and `make_environment(id, **kwargs)`, which
returns `(env, env_params)`. The suite is imported only inside functions. `POST_INSTALL_COMMAND` is an optional
command to run after installing the extra. `tests/environments/test_conformance.py` tests every module here.
"""
