"""The parts of `write_vision_checkpoints.py`."""
