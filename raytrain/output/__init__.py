"""What people look at: the log, TensorBoard files and summaries."""
