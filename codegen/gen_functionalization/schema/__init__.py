"""The frozen model of an operator schema, and its parser."""
