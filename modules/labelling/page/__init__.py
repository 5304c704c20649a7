"""The page in the user's browser that `label` and `view` share, and the server behind it."""
