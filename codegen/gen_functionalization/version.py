"""The one statement of this package's version; the build reads it from here."""

__version__ = "0.2.0"
