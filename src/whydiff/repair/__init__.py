"""Selecting repairs on the emulator, and verifying them on the target."""
