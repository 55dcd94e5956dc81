"""What the emulator alone can tell: candidate faults, their causes, and the noise floor."""
