"""As in `lmdeploy.vl.constants`."""

IMAGE_TOKEN = "<IMAGE_TOKEN>"
"""Marks where each image goes in a prompt's text."""
