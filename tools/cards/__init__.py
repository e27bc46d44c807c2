"""What can be tried of CUDA and Ascend without a card."""
