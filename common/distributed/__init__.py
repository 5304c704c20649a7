"""Work in several processes: starting them, their exchanges, and stopping them."""
