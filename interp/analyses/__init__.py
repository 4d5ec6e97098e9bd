"""One question a file. Each turns prompts and a model into tables."""
