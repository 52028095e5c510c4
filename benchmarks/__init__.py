"""Speed and accuracy of jopt and of comparison libraries: `python -m benchmarks`."""
