"""The one reader of users' tables. Every value stays text, spaces included."""
