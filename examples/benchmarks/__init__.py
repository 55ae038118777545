"""The parts of examples/benchmark_dense.py and examples/benchmark_network.py."""
