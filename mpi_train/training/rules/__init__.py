"""Update rules: each turns a gradient into the step that the weights take."""
