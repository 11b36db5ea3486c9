"""What runs a task: one subpackage per backend, and the reference maths they are tested against."""
