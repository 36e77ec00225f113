"""For backends: `refunctionalize` and `add_back_views`."""
