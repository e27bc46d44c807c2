"""The loop of `learn`: explore, choose, label and train."""
