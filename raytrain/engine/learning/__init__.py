"""One optimizer step: the model, its loss and gradient, the update and the averages."""
