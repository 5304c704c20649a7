"""Training, from the user's request to the last checkpoint. trainer.py has the loop."""
