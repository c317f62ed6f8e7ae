"""Running the engine on Ray: the cluster, one `TorchTrainer` run, and warm worker groups."""

import logging
import warnings

# In a notebook, importing Ray asks twice for ipywidgets, which nothing here uses.
logging.getLogger("ray.widgets.util").addFilter(lambda record: record.levelno > logging.INFO)
warnings.filterwarnings("ignore", "IProgress not found")
