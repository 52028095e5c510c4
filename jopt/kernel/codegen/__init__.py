"""From the graph to LLVM IR: scheduling, memory layout and instruction selection."""
