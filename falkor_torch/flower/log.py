"""A child of Flower's logger, so that its lines reach `flwr run --stream` and a node's console."""

import logging

logger = logging.getLogger("flwr.falkor")
