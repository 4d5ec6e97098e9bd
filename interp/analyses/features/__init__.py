"""Training sparse dictionaries, and finding the texts that most activate a unit."""
