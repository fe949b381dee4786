"""The Triton kernels that run the mixers between split engines, and the means to check them without a GPU."""
