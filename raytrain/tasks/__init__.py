"""The built-in tasks. They use the public interface and nothing else."""
