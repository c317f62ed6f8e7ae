"""The names in TensorBoard's folder. Importing any part of tensorboardX would load torch."""

FOLDER = "tensorboard"
PREFIX = "events.out.tfevents."
PREVIEW = "preview/"
