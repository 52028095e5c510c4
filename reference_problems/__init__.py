"""Published test problems, shared by the benchmarks and the tests."""
