"""Scripts that run a model on one runtime. They import nothing of whydiff, so they can be copied to any machine."""
