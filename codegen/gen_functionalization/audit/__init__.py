"""What a backend without views and mutations still has to do, from its operator list."""
