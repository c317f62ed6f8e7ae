"""Running the engine on Ray: the cluster, one `TorchTrainer` run, and warm worker groups."""
