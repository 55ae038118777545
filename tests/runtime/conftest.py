# They build the runtime, and `make test-runtime` runs them.
collect_ignore = ["test_on_a_cpu.py", "test_on_a_gpu.py", "test_runtime_builds.py"]
