"""The environment contract (`BoundEnvironment`), and its implementations for gymnax and the other suites."""
